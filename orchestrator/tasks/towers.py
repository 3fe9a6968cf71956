"""What the tasks of pairs share: each of two texts becomes a unit vector, and their cosine a score.

The scores over a whole split are TensorFlow ops, so that they are stored with the run.
"""

import keras
import tensorflow as tf
from keras.initializers import Constant

from orchestrator.data.encoded_rows import key_factors
from orchestrator.errors import UserError
from orchestrator.models.pretrained.model import Pretrained
from orchestrator.models.saveable import SaveableModel
from orchestrator.tasks.base import Task, TaskSetup
from orchestrator.tasks.inputs import text_fields, trimmed
from orchestrator.tasks.ranks import EmbeddedPairs
from orchestrator.tasks.sums import Tensors


class Calibration(SaveableModel):
    """A learned straight line from the cosine to the score."""

    def __init__(self, slope: float, offset: float) -> None:
        super().__init__(name="calibration", dtype="float32")
        self.slope = self.add_weight(shape=(), initializer=Constant(slope), name="slope")
        self.offset = self.add_weight(shape=(), initializer=Constant(offset), name="offset")
        self.built = True

    def call(self, cosines: tf.Tensor) -> tf.Tensor:
        return cosines * self.slope + self.offset


class TwoTowers(Task):
    """A task whose model is the encoder: it takes ids [rows, length] and gives vectors [rows, width]."""

    higher_is_better = True
    suits_xla = False

    def __init__(self, shared: bool = True, ignore_methods: list[str] | None = None) -> None:
        self.ignore_methods = ignore_methods or self.ignore_methods
        self.shared = shared

    def build_towers(self, setup: TaskSetup, calibration: Calibration | None = None) -> None:
        self.sides = text_fields(setup.fields, 2, f"The {type(self).__name__.lower()} task")
        self.models = {"model": setup.make_model(input_shapes=(None,))}
        if not self.shared:
            self.models["second"] = setup.make_model(input_shapes=(None,))
        if calibration:
            self.models["calibration"] = calibration
        self.optimizers = {"optimizer": setup.make_optimizer()}
        for side, tower in self.towers():
            shape = getattr(tower(setup.example[side], training=False), "shape", ())
            if len(shape) != 2:
                raise UserError(
                    "The model must encode one text: ids [rows, length] in, and vectors [rows, width] out.\n"
                    "Try model=sentence_encoder."
                )

    def embed(self, batch: Tensors, training: bool) -> list[tf.Tensor]:
        first, second = (batch[side] for side in self.sides)
        if self.shared and isinstance(self.model, Pretrained) and not first.dtype.is_floating:
            # One call has half the operations to compile, and larger products.
            length = tf.maximum(tf.shape(first)[1], tf.shape(second)[1])
            texts = [tf.pad(ids, [[0, 0], [0, length - tf.shape(ids)[1]]]) for ids in (first, second)]
            both = _unit(self.model(trimmed(tf.concat(texts, axis=0)), training=training))
            return [both[: tf.shape(first)[0]], both[tf.shape(first)[0] :]]
        vectors = [self._vectors(batch, side, training) for side in (0, 1)]
        return list(map(_unit, vectors))

    def embed_side(self, batch: Tensors, side: int, training: bool) -> tf.Tensor:
        """Return the unit vectors of the first texts, or of the second."""
        return _unit(self._vectors(batch, side, training))

    def score(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return self.models["calibration"](cosines(first, second))

    def towers(self) -> list[tuple[str, keras.Model]]:
        """Return each text's field, with its encoder."""
        return list(zip(self.sides, (self.model, self.models.get("second", self.model)), strict=True))

    def _vectors(self, batch: Tensors, side: int, training: bool) -> tf.Tensor:
        name, tower = self.towers()[side]
        texts = batch[name]
        if not texts.dtype.is_floating:  # floats come from a frozen encoder, once for all epochs
            texts = trimmed(texts)
        return tower(texts, training=training)


def _unit(vectors: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(tf.cast(vectors, tf.float32), axis=1)


def cosines(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, axis=1)


def embedding_outputs(first: tf.Tensor, second: tf.Tensor) -> Tensors:
    return {"cosine": cosines(first, second), "embedding_0": first, "embedding_1": second}


def spearman(predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    """Return the rank correlation.

    Equal values share their mean rank, and it is 0 where either side is constant.
    """

    def centred_ranks(values: tf.Tensor) -> tf.Tensor:
        ordered = tf.sort(values)
        left = tf.cast(tf.searchsorted(ordered, values, "left"), tf.float64)
        right = tf.cast(tf.searchsorted(ordered, values, "right"), tf.float64)
        ranks = left + right
        return tf.math.l2_normalize(ranks - tf.reduce_mean(ranks))

    return tf.reduce_sum(centred_ranks(predicted) * centred_ranks(true))


def text_keys(tokens: tf.Tensor) -> tf.Tensor:
    """Return a hash of each text, which padding does not change."""
    factors = tf.gather(key_factors(), tf.range(tf.shape(tokens)[1]) % len(key_factors()))
    return tf.reduce_sum(tf.cast(tokens, tf.int64) * factors, axis=1)


def contrastive_losses(pairs: EmbeddedPairs, rows: tf.Tensor, temperature: float) -> tf.Tensor:
    """Return, for each of the matching `rows`, the loss of picking its second text from all second texts.

    Second texts that the batch shows to match the same first text are not used as negatives.
    """
    first, second, first_keys, second_keys = pairs
    queries = tf.gather(first, rows)
    same_first = tf.gather(first_keys, rows)[:, None] == tf.gather(first_keys, rows)[None, :]
    same_second = tf.gather(second_keys, rows)[:, None] == second_keys[None, :]
    known = tf.matmul(tf.cast(same_first, tf.float32), tf.cast(same_second, tf.float32)) > 0
    negatives = tf.where(known, -1e4, tf.matmul(queries, second, transpose_b=True))
    logits = tf.concat([cosines(queries, tf.gather(second, rows))[:, None], negatives], axis=1)
    return -tf.nn.log_softmax(logits / temperature)[:, 0]
