"""The metric that a run or a sweep is judged by, and whether higher or lower is better."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from orchestrator.errors import UserError

_LOWER_IS_BETTER = re.compile(
    r"(?i)loss|error|entropy|perplexity|rmse|mse|mae|^time/|memory|(?<![a-z])(s?mape|msle|wer|cer)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    r"(?i)accuracy|precision|recall|f1|auc|spearman|pearson|r2|bleu|rouge|^throughput/"
    r"|(?<![a-z])(acc|m?iou|io_u|dice|mrr|ndcg)(?![a-z])"
)


@dataclass(frozen=True)
class Objective:
    metric: str  # as logged, such as val/accuracy
    direction: str  # min or max

    @classmethod
    def of(cls, metric: str, higher_is_better: bool) -> Self:
        return cls(metric, "max" if higher_is_better else "min")

    @property
    def higher_is_better(self) -> bool:
        return self.direction == "max"

    def gain(self, score: float) -> float:
        """Return the score, signed so that more is better."""
        return score if self.higher_is_better else -score

    def best(self, scores: Iterable[float]) -> float:
        return max(scores, key=self.gain)


def directed(metric: str, direction: str | None, main: Objective, key: str) -> Objective:
    """Return the metric with `direction`, or else with the one that `main` or its own name gives it.

    Raises:
        UserError: If neither tells. It asks for the config key `key`.
    """
    if direction:
        return Objective(metric, direction)
    if metric.rpartition("/")[2] == main.metric.rpartition("/")[2]:
        return Objective(metric, main.direction)
    if _LOWER_IS_BETTER.search(metric):
        return Objective(metric, "min")
    if _HIGHER_IS_BETTER.search(metric):
        return Objective(metric, "max")
    raise UserError(
        f"The name {metric} does not tell whether higher or lower is better.\nAdd {key}=max or {key}=min."
    )
