"""Score a config's validation rows."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.engine.callbacks.base import Evaluator, Logs, Periodic, Record
from orchestrator.engine.evaluation import Scored
from orchestrator.engine.progress import Progress
from orchestrator.runtime.clock import TimeLedger


@dataclass
class Validation(Periodic, Evaluator):
    """Is due every so many steps and at the last one, also in a run that has nothing to `score`.

    A stop can interrupt only the scoring. Put this first, so that `progress` is unchanged then.
    """

    score: Callable[[], Scored] | None
    record: Record
    ledger: TimeLedger
    can_be_cut_short = True

    def evaluate(self, progress: Progress) -> Logs:
        if self.score is None:
            return {}
        with self.ledger.phase("evaluation"):
            scores = {f"val/{name}": value for name, value in self.score().scores.items()}
        self.record.log_metrics(progress.step, scores)
        return scores
