"""Score the validation rows, and keep the best step, patience and the plateau schedule."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import Task
from orchestrator.tracking import tags
from orchestrator.training.callbacks.base import Logs, Periodic, Record
from orchestrator.training.learning_rates import LearningRates
from orchestrator.training.progress import Progress


@dataclass
class Validation(Periodic):
    task: Task
    score: Callable[[], dict[str, float]]
    patience: int | None
    rates: LearningRates
    record: Record
    ledger: TimeLedger

    def on_due(self, progress: Progress, logs: Logs) -> None:
        """A stop can interrupt only the scoring, and `progress` is unchanged until that is done."""
        with self.ledger.phase("evaluation"):
            scores, metric = self.score(), self.task.main_metric
        if metric not in scores:
            hint = did_you_mean(metric, scores)
            raise UserError(f"The task's main_metric is {metric}, which it does not measure. {hint}")
        if progress.take_scores(scores, metric, self.task.higher_is_better):
            self.record.set_tags({tags.BEST_STEP: progress.step, tags.BEST_SCORE: scores[metric]})
        self.rates.lower_on_plateau(progress)
        if self.patience and progress.evaluations_since_best >= self.patience and not progress.finished:
            progress.stopped_by = "patience"
        logs |= {f"val/{name}": value for name, value in scores.items()}
        self.record.log_metrics(progress.step, logs)
