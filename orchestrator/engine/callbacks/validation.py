"""Score a config's validation rows."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.engine.callbacks.base import Evaluator, Logs, Record
from orchestrator.engine.evaluation import Scored
from orchestrator.engine.progress import Progress
from orchestrator.runtime.clock import TimeLedger


@dataclass
class Validation(Evaluator):
    """Is due every so many steps and at the last one, also in a run that has nothing to `score`.

    A stop can interrupt only the scoring. Put this first, so that `progress` is unchanged then.
    """

    every: int
    score: Callable[[], Scored] | None
    record: Record
    ledger: TimeLedger
    can_be_cut_short = True

    def steps_until_due(self, step: int) -> int:
        return self.every - step % self.every

    def is_due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.finished

    def evaluate(self, progress: Progress) -> Logs:
        if self.score is None:
            return {}
        with self.ledger.phase("evaluation"):
            scores = {f"val/{name}": value for name, value in self.score().scores.items()}
        self.record.log_metrics(progress.step, scores)
        return scores
