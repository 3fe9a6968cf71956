"""What happens at each evaluation: scores, the best so far, patience, the plateau schedule and hooks."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.config.training import ScheduleSettings
from orchestrator.errors import UserError, did_you_mean
from orchestrator.files import write_atomically
from orchestrator.tasks.base import Task
from orchestrator.tasks.evaluation_event import Evaluation
from orchestrator.tracking import tags
from orchestrator.tracking.recorder import Recorder
from orchestrator.training.progress import Progress, Pruner, Report
from orchestrator.training.schedule import lower_on_plateau

Hook = Callable[[Evaluation], None]


@dataclass(frozen=True)
class Validation:
    task: Task
    score: Callable[[], dict[str, float]] | None  # None without validation rows
    hooks: Sequence[Hook]
    prune: Pruner | None
    patience: int | None
    schedule: ScheduleSettings
    steps_per_epoch: int
    recorder: Recorder

    def run(self, progress: Progress) -> None:
        """A stop can interrupt only the scoring, and `progress` is unchanged until that is done."""
        if self.score:
            self._judge(self.score(), progress)
        scores = {f"val/{name}": value for name, value in progress.scores.items()}
        if scores:
            self.recorder.log_metrics(progress.step, scores)
        progress.hook_states += [{} for _ in self.hooks[len(progress.hook_states) :]]
        for index, hook in enumerate(self.hooks):
            event = Evaluation(
                progress.step,
                progress.step / self.steps_per_epoch,
                dict(scores),
                self.task,
                progress.hook_states[index],
                progress.finished,
            )
            hook(event)
            progress.hook_states[index] = _as_json(event.state)
            self._record(event)
            if event.stops and not progress.finished:
                progress.stopped_by = "hook"
            scores |= event.numbers
        main_metric = f"val/{self.task.main_metric}"
        report = Report(progress.step, progress.total_steps, scores, main_metric, self.task.higher_is_better)
        if self.prune and self.prune(report) and not progress.finished:
            progress.stopped_by = "pruning"

    def _judge(self, scores: dict[str, float], progress: Progress) -> None:
        metric = self.task.main_metric
        if metric not in scores:
            raise UserError(
                f"The task's main_metric is {metric}, which it does not measure. "
                f"{did_you_mean(metric, scores)}"
            )
        if progress.take_scores(scores, metric, self.task.higher_is_better):
            self.recorder.set_tags({tags.BEST_STEP: progress.step, tags.BEST_SCORE: scores[metric]})
        lower_on_plateau(self.schedule, progress)
        if self.patience and progress.evaluations_since_best >= self.patience and not progress.finished:
            progress.stopped_by = "patience"

    def _record(self, event: Evaluation) -> None:
        if event.numbers:
            self.recorder.log_metrics(event.step, event.numbers)
        for name, content in event.files.items():
            write_atomically(self.recorder.files / name, content)


def _as_json(state: dict) -> dict:
    """As a checkpoint would give it back, so that a hook sees the same with and without a resume."""

    def plain(value: object) -> object:
        if hasattr(value, "numpy"):
            value = value.numpy()
        if not hasattr(value, "tolist"):
            raise UserError(
                f"A hook's state must hold numbers, text, lists and dicts, not {type(value).__name__}."
            )
        return value.tolist()

    return dict(json.loads(json.dumps(state, default=plain)))
