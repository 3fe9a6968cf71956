"""Learn whether two texts belong together."""

import tensorflow as tf

from orchestrator.config.checks import require
from orchestrator.data.encoded_rows import key_field
from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.ranks import EmbeddedPairs, Ranking, rank_scores
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.towers import (
    Calibration,
    TwoTowers,
    contrastive_losses,
    embedding_outputs,
    text_keys,
)

_LABELS_OF_A_MATCH = ("1", "1.0", "true", "yes")


class Pairs(TwoTowers):
    """A task of labelled pairs.

    The loss is the cross-entropy of each pair's label, which calibrates the probabilities. In training, each
    matching pair must also pick its second text from all in the batch, which teaches it to rank.
    """

    main_metric = "recall_at_1"

    def __init__(
        self,
        shared: bool = True,
        temperature: float = 0.1,
        match: str | int | bool | None = None,
        ignore_methods: list[str] | None = None,
    ) -> None:
        super().__init__(shared, ignore_methods)
        require(temperature > 0, "task.temperature", temperature, "above 0")
        self.temperature = temperature
        self.match = match

    def build(self, setup: TaskSetup) -> None:
        self.build_towers(setup, Calibration(slope=10.0, offset=-4.0))
        if TARGET not in setup.example:
            raise UserError(
                "The pairs task needs pairs that do not match.\n"
                "Set data.target to a column of 0 and 1, "
                "draw them with data.negatives=6, or use task=retrieval."
            )
        self.match_index = 1
        if setup.preprocessor.target:
            self.match_index = self._match_index(setup.preprocessor.classes)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        first, second = self.embed(batch, training)
        matches = batch[TARGET] == self.match_index
        logits = self.score(first, second)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(matches, tf.float32), logits)
        pairs = EmbeddedPairs(first, second, *(_keys(batch, side) for side in self.sides))
        accuracy = Sum.of((logits > 0) == matches)
        if training:
            # A mean over the matches, however few of the rows they are.
            rows = tf.where(matches)[:, 0]
            ranking = tf.reduce_sum(contrastive_losses(pairs, rows, self.temperature))
            ranking /= tf.maximum(tf.reduce_sum(tf.cast(matches, tf.float32)), 1)
            return {"loss": Sum.of(losses + ranking), "accuracy": accuracy}
        return {
            "loss": Sum.of(losses),
            "accuracy": accuracy,
            "predicted": tf.where(logits > 0, self.match_index, 1 - self.match_index),
            "true": batch[TARGET],
        } | {name: tf.boolean_mask(values, matches) for name, values in pairs._asdict().items()}

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        return means | {"recall_at_1": rank_scores(Ranking.of(rows).among_candidates())["recall_at_1"]}

    def predict(self, batch: Tensors) -> Tensors:
        vectors = self.embed(batch, False)
        logits = self.score(*vectors) * (1 if self.match_index else -1)
        probabilities = tf.sigmoid(tf.stack([-logits, logits], axis=1))
        return {"probabilities": probabilities} | embedding_outputs(*vectors)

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


def _keys(batch: Tensors, side: str) -> tf.Tensor:
    if key_field(side) in batch:
        return batch[key_field(side)]
    return text_keys(batch[side])
