"""Learn to find a text's partner, from pairs that all belong together."""

import tensorflow as tf

from orchestrator.config.checks import require
from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.ranks import EmbeddedPairs, Ranking, rank_scores
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.towers import TwoTowers, contrastive_losses, cosines, embedding_outputs, text_keys


class Retrieval(TwoTowers):
    """A task in which each first text must pick its own second text from all in the batch.

    With hard negatives the second text of a training batch is [rows, length, 1 + negatives].
    """

    main_metric = "mrr"

    def __init__(
        self, shared: bool = True, temperature: float = 0.05, ignore_methods: list[str] | None = None
    ) -> None:
        super().__init__(shared, ignore_methods)
        require(temperature > 0, "task.temperature", temperature, "above 0")
        self.temperature = temperature

    def build(self, setup: TaskSetup) -> None:
        if TARGET in setup.example:
            raise UserError(
                "The retrieval task takes only pairs that belong together.\n"
                "Set data.target=null and data.negatives=0, or use task=pairs."
            )
        self.build_towers(setup)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        queries, answers = (batch[side] for side in self.sides)
        if answers.shape.rank == 3:  # the positives come first, so that row i still has its own at i
            answers = tf.reshape(tf.transpose(answers, [2, 0, 1]), [-1, tf.shape(answers)[1]])
        first, second = self.embed(dict(zip(self.sides, (queries, answers), strict=True)), training)
        pairs = EmbeddedPairs(first, second, text_keys(queries), text_keys(answers))
        rows = tf.range(tf.shape(first)[0])
        measures = {"loss": Sum.of(contrastive_losses(pairs, rows, self.temperature))}
        if training:
            return measures
        return measures | pairs._asdict()

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        ranking = Ranking.of(rows)
        return means | rank_scores(ranking.among_candidates()) | rank_scores(ranking.among_all(), "_of_all")

    def predict(self, batch: Tensors) -> Tensors:
        vectors = self.embed(batch, False)
        return {"value": cosines(*vectors)} | embedding_outputs(*vectors)
