"""Score the validation rows, and follow one metric for the best step, patience and the plateau schedule."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.engine.callbacks.base import Logs, Periodic, Record
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.objective import Objective
from orchestrator.engine.progress import Progress
from orchestrator.errors import UserError, did_you_mean
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.tracking import tags


@dataclass
class Validation(Periodic):
    score: Callable[[], dict[str, float]]
    record: Record
    ledger: TimeLedger
    can_be_cut_short = True

    def on_due(self, progress: Progress, logs: Logs) -> None:
        """A stop can interrupt only the scoring. Put this first, so that `progress` is unchanged then."""
        with self.ledger.phase("evaluation"):
            logs |= {f"val/{name}": value for name, value in self.score().items()}
        self.record.log_metrics(progress.step, logs)


@dataclass
class Monitor(Periodic):
    """Put this after the callback that logs the metric. A `train/` metric is the open logging window's."""

    objective: Objective
    patience: int | None
    rates: LearningRates
    record: Record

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
        scores = {_stored_name(name): value for name, value in logs.items() if name.startswith("val/")}
        scores[_stored_name(metric)] = logs[metric]
        if progress.take_scores(scores, _stored_name(metric), self.objective.higher_is_better):
            self.record.set_tags({tags.BEST_STEP: progress.step, tags.BEST_SCORE: logs[metric]})
        self.rates.lower_on_plateau(progress)
        if self.patience and progress.evaluations_since_best >= self.patience and not progress.finished:
            progress.stopped_by = "patience"


def best_score(progress: Progress, objective: Objective) -> float | None:
    return progress.best_scores.get(_stored_name(objective.metric))


def not_logged(metric: str, logged: list[str]) -> UserError:
    return UserError(
        f"trainer.monitor={metric} is not logged at this run's evaluations. {did_you_mean(metric, logged)}\n"
        "Name a val/ or train/ metric, one that a hook logs, or add it with task.metrics."
    )


def _stored_name(metric: str) -> str:
    """Checkpoints hold the validation scores without their prefix."""
    return metric.removeprefix("val/")
