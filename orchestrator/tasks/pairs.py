"""Learn whether two texts belong together."""

import numpy as np
import tensorflow as tf

from orchestrator.config.checks import require
from orchestrator.data.fields import TARGET
from orchestrator.data.store.arrays import mixed
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.towers import Calibration, TwoTowers, cosines, embedding_outputs, recall_at_1

_LABELS_OF_A_MATCH = ("1", "1.0", "true", "yes")
_KEY_FACTORS = mixed(np.arange(256)).view(np.int64) | 1


class Pairs(TwoTowers):
    """The loss is the cross-entropy of each pair's label, which calibrates the probabilities. In training,
    each matching pair must also pick its second text from all in the batch, which teaches it to rank."""

    main_metric = "recall_at_1"

    def __init__(
        self,
        shared: bool = True,
        temperature: float = 0.1,
        match: str | int | bool | None = None,
        ignore_methods: list[str] | None = None,
    ) -> None:
        self.ignore_methods = ignore_methods or self.ignore_methods
        require(temperature > 0, "task.temperature", temperature, "above 0")
        self.shared, self.temperature, self.match = shared, temperature, match

    def build(self, setup: TaskSetup) -> None:
        self.build_towers(setup, Calibration(slope=10.0, offset=-4.0))
        if TARGET not in setup.example:
            raise UserError(
                "The pairs task needs pairs that do not match.\n"
                "Set data.target to a column of 0 and 1, or draw them with data.negatives=6."
            )
        self.match_index = self._match_index(setup.preprocessor.classes) if setup.preprocessor.target else 1

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        first, second = self.embed(batch, training)
        matches = batch[TARGET] == self.match_index
        logits = self.score(first, second)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(matches, tf.float32), logits)
        first_keys, second_keys = (_keys(batch[side]) for side in self.sides)
        accuracy = Sum.of((logits > 0) == matches)
        if training:
            # A mean over the matches, however few of the rows they are.
            ranking = tf.reduce_sum(self._contrastive_losses(first, second, first_keys, second_keys, matches))
            ranking /= tf.maximum(tf.reduce_sum(tf.cast(matches, tf.float32)), 1)
            return {"loss": Sum.of(losses + ranking), "accuracy": accuracy}
        parts = {"first": first, "second": second, "first_keys": first_keys, "second_keys": second_keys}
        return {
            "loss": Sum.of(losses),
            "accuracy": accuracy,
            "predicted": tf.where(logits > 0, self.match_index, 1 - self.match_index),
            "true": batch[TARGET],
        } | {name: tf.boolean_mask(values, matches) for name, values in parts.items()}

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        recall = recall_at_1(rows["first"], rows["second"], rows["first_keys"], rows["second_keys"])
        return means | {"recall_at_1": recall}

    def predict(self, batch: Tensors) -> Tensors:
        vectors = self.embed(batch, False)
        logits = self.score(*vectors) * (1 if self.match_index else -1)
        probabilities = tf.sigmoid(tf.stack([-logits, logits], axis=1))
        return {"probabilities": probabilities} | embedding_outputs(*vectors)

    def _contrastive_losses(
        self,
        first: tf.Tensor,
        second: tf.Tensor,
        first_keys: tf.Tensor,
        second_keys: tf.Tensor,
        matches: tf.Tensor,
    ) -> tf.Tensor:
        """Second texts that the batch shows to match the same first text are not used as negatives."""
        rows = tf.where(matches)[:, 0]
        queries = tf.gather(first, rows)
        same_first = tf.gather(first_keys, rows)[:, None] == tf.gather(first_keys, rows)[None, :]
        same_second = tf.gather(second_keys, rows)[:, None] == second_keys[None, :]
        known = tf.matmul(tf.cast(same_first, tf.float32), tf.cast(same_second, tf.float32)) > 0
        negatives = tf.where(known, -1e4, tf.matmul(queries, second, transpose_b=True))
        logits = tf.concat([cosines(queries, tf.gather(second, rows))[:, None], negatives], axis=1)
        return -tf.nn.log_softmax(logits / self.temperature)[:, 0]

    def _match_index(self, classes: list[str]) -> int:
        if len(classes) != 2:
            raise UserError(
                f"The pairs task needs a target of two labels, such as 0 and 1, not {len(classes)}.\n"
                "For graded scores use +experiment=similarity, and for more labels +experiment=text."
            )
        wanted = _LABELS_OF_A_MATCH if self.match is None else (str(self.match).casefold(),)
        for index, label in enumerate(classes):
            if label.casefold() in wanted:
                return index
        raise UserError(f"Set task.match to the label of the pairs that match: {' or '.join(classes)}.")


def _keys(tokens: tf.Tensor) -> tf.Tensor:
    """A hash of each text, which padding does not change."""
    factors = tf.gather(_KEY_FACTORS, tf.range(tf.shape(tokens)[1]) % len(_KEY_FACTORS))
    return tf.reduce_sum(tf.cast(tokens, tf.int64) * factors, axis=1)
