"""What `pairs` and `similarity` share: each of two texts becomes a unit vector, and their cosine a score."""

import keras
import tensorflow as tf

from orchestrator.errors import UserError
from orchestrator.tasks.base import Task, TaskSetup
from orchestrator.tasks.sums import Tensors
from orchestrator.tasks.tokens import text_fields, trimmed


class Calibration(keras.Model):
    """A learned straight line from the cosine to the score."""

    def __init__(self, slope: float, offset: float) -> None:
        super().__init__(name="calibration", dtype="float32")
        self.slope = self.add_weight(shape=(), initializer=keras.initializers.Constant(slope), name="slope")
        self.offset = self.add_weight(
            shape=(), initializer=keras.initializers.Constant(offset), name="offset"
        )
        self.built = True

    def call(self, cosines: tf.Tensor) -> tf.Tensor:
        return cosines * self.slope + self.offset


class TwoTowers(Task):
    """The config's model is the encoder: it takes ids [rows, length] and gives vectors [rows, width]."""

    higher_is_better = True
    suits_xla = False
    shared: bool

    def build_towers(self, setup: TaskSetup, calibration: Calibration) -> None:
        self.sides = text_fields(setup.fields, 2, f"The {type(self).__name__.lower()} task")
        self.models = {"model": setup.make_model(input_shapes=(None,))}
        if not self.shared:
            self.models["second"] = setup.make_model(input_shapes=(None,))
        self.models["calibration"] = calibration
        self.optimizers = {"optimizer": setup.make_optimizer()}
        for side, tower in self._towers():
            shape = getattr(tower(setup.example[side], training=False), "shape", ())
            if len(shape) != 2:
                raise UserError(
                    "The model must encode one text: ids [rows, length] in, and vectors [rows, width] out.\n"
                    "Try model=sentence_encoder."
                )

    def embed(self, batch: Tensors, training: bool) -> list[tf.Tensor]:
        vectors = [tower(trimmed(batch[side]), training=training) for side, tower in self._towers()]
        return [tf.math.l2_normalize(tf.cast(vector, tf.float32), axis=1) for vector in vectors]

    def score(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return self.models["calibration"](cosines(first, second))

    def _towers(self) -> list[tuple[str, keras.Model]]:
        return list(zip(self.sides, (self.model, self.models.get("second", self.model)), strict=True))


def cosines(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, axis=1)


def embedding_outputs(first: tf.Tensor, second: tf.Tensor) -> Tensors:
    return {"cosine": cosines(first, second), "embedding_0": first, "embedding_1": second}
