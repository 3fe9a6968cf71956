"""What `pairs` and `similarity` share: each of two texts becomes a unit vector, and their cosine a score.

The scores over a whole split are TensorFlow ops, so that they are stored with the run.
"""

import keras
import tensorflow as tf
from keras.initializers import Constant

from orchestrator.errors import UserError
from orchestrator.tasks.base import Task, TaskSetup
from orchestrator.tasks.inputs import text_fields, trimmed
from orchestrator.tasks.sums import Sum, Tensors

CANDIDATES = 100


class Calibration(keras.Model):
    """A learned straight line from the cosine to the score."""

    def __init__(self, slope: float, offset: float) -> None:
        super().__init__(name="calibration", dtype="float32")
        self.slope = self.add_weight(shape=(), initializer=Constant(slope), name="slope")
        self.offset = self.add_weight(shape=(), initializer=Constant(offset), name="offset")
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


def spearman(predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    """Equal values share their mean rank. It is 0 where either side is constant."""

    def centred_ranks(values: tf.Tensor) -> tf.Tensor:
        ordered = tf.sort(values)
        bounds = [tf.cast(tf.searchsorted(ordered, values, side), tf.float64) for side in ("left", "right")]
        ranks = bounds[0] + bounds[1]
        return tf.math.l2_normalize(ranks - tf.reduce_mean(ranks))

    return tf.reduce_sum(centred_ranks(predicted) * centred_ranks(true))


def recall_at_1(
    first: tf.Tensor, second: tf.Tensor, first_keys: tf.Tensor, second_keys: tf.Tensor
) -> tf.Tensor:
    """The share of positive pairs whose second text is nearer to the first than 99 other second texts are.

    Keys are hashes of the texts. The distractors are the distinct texts that follow the true one in key
    order, whatever the order of the rows. A known positive is no distractor, and a tie is a miss.
    """
    order = tf.argsort(second_keys, stable=True)
    first, second, first_keys, second_keys = (
        tf.gather(part, order) for part in (first, second, first_keys, second_keys)
    )
    _, query = tf.unique(first_keys, out_idx=tf.int64)
    distinct, answer = tf.unique(second_keys, out_idx=tf.int64)
    count = tf.size(distinct, tf.int64)
    vectors = tf.gather(second, tf.searchsorted(second_keys, distinct))
    known = tf.sort(query * count + answer)

    def closeness(candidates: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(first * tf.gather(vectors, candidates), axis=1)

    own = closeness(answer)

    def compare_next(offset: tf.Tensor, distractors: tf.Tensor, is_top: tf.Tensor) -> tuple[tf.Tensor, ...]:
        candidates = (answer + offset) % count
        pairs = query * count + candidates
        is_distractor = tf.searchsorted(known, pairs, "left") == tf.searchsorted(known, pairs, "right")
        is_distractor &= distractors < CANDIDATES - 1
        return (
            offset + 1,
            distractors + tf.cast(is_distractor, tf.int64),
            is_top & (~is_distractor | (own > closeness(candidates))),
        )

    _, _, is_top = tf.while_loop(
        lambda offset, distractors, _: (offset < count) & tf.reduce_any(distractors < CANDIDATES - 1),
        compare_next,
        (tf.constant(1, tf.int64), tf.zeros_like(answer), tf.ones_like(answer, tf.bool)),
    )
    return tf.math.divide_no_nan(*Sum.of(is_top))
