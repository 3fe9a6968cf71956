"""Let a sweep's search end a trial that is behind the others."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.engine.callbacks.base import Callback, Logs
from orchestrator.engine.objective import Objective
from orchestrator.engine.progress import Progress


@dataclass(frozen=True)
class PruningReport:
    """One evaluation, as a search sees it."""

    step: int
    total_steps: int
    scores: dict[str, float]  # by their logged names, like `main_metric`
    main_metric: str
    higher_is_better: bool


Pruner = Callable[[PruningReport], bool]  # true ends the run


@dataclass
class Pruning(Callback):
    prune: Pruner
    objective: Objective
    follows_evaluation = True

    def on_due(self, progress: Progress, logs: Logs) -> None:
        main = self.objective
        report = PruningReport(
            progress.step, progress.total_steps, dict(logs), main.metric, main.higher_is_better
        )
        if self.prune(report) and not progress.finished:
            progress.stopped_by = "pruning"
