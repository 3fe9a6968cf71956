"""Train a run whose values change on the way. At each change it saves, is built anew, and resumes."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from orchestrator.config.history import periods
from orchestrator.config.identity import differences, essential_values
from orchestrator.config.schema import Config
from orchestrator.data.dataset import Dataset
from orchestrator.engine.cadence import Halt, Paused
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.terminal import note, warn

WAITING = "SCHEDULED"  # MLflow's status for a run that has paused


@dataclass(frozen=True, kw_only=True)
class _Period(OpenRun):
    """A run under the values of one period. What it records as its config is still the whole."""

    whole: OpenRun
    is_first: bool  # in this command

    def checking(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return self.whole.checking() if self.is_first else contextlib.nullcontext()

    def note_continuation(self, step: int, where: str) -> None:
        if self.is_first and not (self.earlier and self.earlier.status == WAITING and self.is_trial):
            super().note_continuation(step, where)


def execute_history(
    run: OpenRun, dataset: Dataset, prune: Pruner | None = None, halt: Halt | None = None
) -> RunResult:
    """Train the run to its end, under each period's values in turn. Raises `Paused` at a `halt`."""
    from orchestrator.workloads.configured.execute import (
        execute,  # needs the TensorFlow that opening the run has started
    )

    if not (run.config.trainer.history or halt):
        return execute(run, dataset, prune)
    step, ledger, before = _saved_step(run), run.cadence.ledger, None
    while True:
        until, config = next(period for period in periods(run.config) if not period[0] or period[0] > step)
        end = Halt(until) if until and not (halt and halt.step <= until) else halt
        if before and not run.is_trial:
            _note_changes(step, before, config)
        own: dict[str, Any] = {
            "config": config,
            "cadence": run.cadence.with_halt(end, ledger),
            "recorded": Numerics.read(run.recorder.files) or run.recorded,
        }
        shared = {field.name: getattr(run, field.name) for field in dataclasses.fields(OpenRun)}
        try:
            with ledger.phase("startup"):
                result = execute(_Period(**shared | own, whole=run, is_first=before is None), dataset, prune)
        except Paused as paused:
            if halt and not halt.prunes and paused.step >= halt.step:
                raise
            # A new clock, since resuming adds the times that the checkpoint holds.
            step, ledger, before = paused.step, TimeLedger(), config
            continue
        if until and not result.stopped_by and result.steps <= until:
            warn(f"the run has ended at step {result.steps}, and trainer.history reaches to step {until}.")
        return result


def _saved_step(run: OpenRun) -> int:
    """The last step that is done with. One that was stopped while it evaluated keeps its period's values."""
    with contextlib.closing(Checkpoints(run.recorder.files, run.config.checkpoint.keep)) as checkpoints:
        newest = checkpoints.newest()
    return newest.step - (newest.progress["reviewed_step"] < newest.step) if newest else 0


def _note_changes(step: int, before: Config, after: Config) -> None:
    changed = differences(essential_values(before), essential_values(after))
    if listed := " ".join(f"{key}={new}" for key, (_, new) in changed.items()):
        note(f"From step {step}: {listed}")
