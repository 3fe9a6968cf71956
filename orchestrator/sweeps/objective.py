"""The metric that a sweep ranks by, and which way is better."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from orchestrator.config.search import SearchSettings
from orchestrator.errors import UserError, did_you_mean
from orchestrator.sweeps.trial import TrialRecord

_SECTIONS = ("val/", "test/", "train/", "throughput/", "time/", "system/")
_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|perplexity|rmse|mse|mae|^time/|memory")
_HIGHER_IS_BETTER = re.compile(r"accuracy|precision|recall|f1|auc|spearman|pearson|r2|^throughput/")


@dataclass(frozen=True)
class Objective:
    metric: str
    direction: str

    def gain(self, score: float) -> float:
        """The score, signed so that more is better."""
        return score if self.direction == "max" else -score

    def best(self, scores: Iterable[float]) -> float:
        return max(scores, key=self.gain)

    def read(self, scores: Mapping[str, float]) -> float:
        if self.metric not in scores:
            raise UserError(
                f"The sweep ranks by {self.metric}, which this trial does not log. "
                f"{did_you_mean(self.metric, scores)}\nName one that all trials log with search.metric."
            )
        return scores[self.metric]


def choose_objective(settings: SearchSettings, main: Objective) -> Objective:
    """The metric that the settings name, or else the task's `main` one."""
    metric = named_metric(settings) or main.metric
    if metric == main.metric:
        return Objective(metric, settings.direction or main.direction)
    if settings.direction:
        return Objective(metric, settings.direction)
    if _LOWER_IS_BETTER.search(metric):
        return Objective(metric, "min")
    if _HIGHER_IS_BETTER.search(metric):
        return Objective(metric, "max")
    raise UserError(
        f"Is a higher or a lower {metric} better?\nAdd search.direction=max or search.direction=min."
    )


def named_metric(settings: SearchSettings) -> str | None:
    name = settings.metric
    return name if name is None or name.startswith(_SECTIONS) else f"val/{name}"


def ranked(trials: Iterable[TrialRecord], objective: Objective | None) -> list[TrialRecord]:
    """Best first. Trials that ran to their end come before pruned ones, and failed ones come last."""
    order = ("finished", "pruned", "running", "waiting", "failed")

    def place(trial: TrialRecord) -> tuple[int, float, int]:
        loss = -objective.gain(trial.score) if objective and trial.score is not None else float("inf")
        return order.index(trial.state), loss, trial.number

    return sorted(trials, key=place)
