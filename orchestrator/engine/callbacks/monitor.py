"""Follow one metric, for the best step, patience and the plateau schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.callbacks.base import Callback, Logs, Record
from orchestrator.engine.objective import Objective
from orchestrator.engine.progress import Progress
from orchestrator.errors import UserError, did_you_mean
from orchestrator.store.tracking import tags


@dataclass
class Monitor(Callback):
    """Put this after the callback that logs the metric. A `train/` metric is the open logging window's."""

    objective: Objective
    record: Record
    patience: int | None = None
    lower_on_plateau: Callable[[Progress], None] | None = None
    follows_evaluation = True

    def on_due(self, progress: Progress, logs: Logs) -> None:
        metric = self.objective.metric
        means = {f"train/{name}": mean for name, mean in progress.means.items()}
        if metric in means and metric not in logs:
            logs[metric] = means[metric]
            self.record.log_metrics(progress.step, {metric: means[metric]})
        if metric not in logs:
            if progress.scores:  # a hook may leave out later evaluations
                return
            raise not_logged(metric, [*logs, *means])
        scores = {stored_name(name): value for name, value in logs.items() if name.startswith("val/")}
        scores[stored_name(metric)] = logs[metric]
        if progress.take_scores(scores, stored_name(metric), self.objective.higher_is_better):
            self.record.set_tags(score_tags(self.objective, progress))
        if self.lower_on_plateau:
            self.lower_on_plateau(progress)
        if self.patience and progress.evaluations_since_best >= self.patience and not progress.finished:
            progress.stopped_by = "patience"


def score_tags(objective: Objective, progress: Progress) -> dict[str, Any]:
    return {
        tags.MAIN_METRIC: objective.metric,
        tags.DIRECTION: "maximize" if objective.higher_is_better else "minimize",
        tags.BEST_STEP: progress.best_step,
        tags.BEST_SCORE: progress.best_scores.get(stored_name(objective.metric)),
    }


def not_logged(metric: str, logged: list[str]) -> UserError:
    return UserError(
        f"trainer.monitor={metric} is not logged at this run's evaluations. {did_you_mean(metric, logged)}\n"
        "Name a val/ or train/ metric, one that a hook logs, or add it with task.metrics."
    )


def stored_name(metric: str) -> str:
    """Return the metric's name in a checkpoint, which holds the validation scores without their prefix."""
    return metric.removeprefix("val/")
