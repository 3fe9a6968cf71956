"""What the life cycle asks of a kind of work."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from orchestrator.config.identity import Identity
from orchestrator.config.schema import Config
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking.logged_model import FOLDER as MODEL
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.features import Support

UNSEEN_DATA = "script"  # the fingerprint of data that the user's program reads itself


@dataclass(frozen=True)
class WorkloadSetup:
    """What a workload is told of its job.

    Attributes:
        source: The stored run that the job resumes, forks or repeats.
        continuable: Finds the other runs whose recorded fingerprint the data may have.
        is_private: Whether the job must keep its writes out of the working folder.
        is_quiet: Whether the data has been described before.
    """

    config: Config
    store: Store
    source: RunInfo | None
    continuable: Callable[[], Sequence[RunInfo]]
    is_private: bool
    is_quiet: bool


class Workload(Protocol):
    """One job's work. Subclass this, and add the class to `registry.WORKLOADS`.

    The methods with a body suit a program of the user's, which `script.path` names.

    Attributes:
        support: The features that it has. All others are refused.
        reads_own_data: Its data, its model and its scores are the program's affair, and no config says what
            they are.
        draws_seed: It gets a fresh seed unless the command gives one.
        owns_process: It expects a process as Python would start it, with the standard output, the main thread
            and a fixed hash seed. As a trial or a rerun it gets a new one, and keeps its writes private.
        records_numerics: It writes `numerics.json`, as TensorFlow's work must for an exact resume.
    """

    support: ClassVar[Support]
    reads_own_data: ClassVar[bool] = True
    draws_seed: ClassVar[bool] = True
    owns_process: ClassVar[bool] = False
    records_numerics: ClassVar[bool] = True

    @staticmethod
    def handles(program: str | None) -> bool:
        """Return whether a job with this `script.path` is of this kind."""

    def prepare(self, setup: WorkloadSetup) -> Identity:
        """Make the input ready, and return what tells this job's run from others. No run exists yet."""

    def adopt(self, run: OpenRun) -> OpenRun:
        """Take over the run once it is open, and return it with any `changes` that this has found."""
        return run

    def train(self, run: OpenRun, prune: Pruner | None) -> None:
        """Train from wherever the run has got to. It is called for each piece of the run's schedule.

        It must enter `run.checking()`, which records the config, and call `run.note_continuation`. One that
        names a best step must also keep that step's checkpoint, as `Loop` does with `hold_best`.
        """

    def store_model(self) -> RunResult:
        """Store what `train` has made, and return the result of `run.finish`."""

    @staticmethod
    def has_code_here(run: RunInfo, stored_code: Path) -> bool:
        """Return whether the working folder has the user's code, so that a resume needs no stored copy."""
        return os.path.isfile(run.script or "")

    def next_commands(self, run: OpenRun) -> list[tuple[str, ...]]:
        """Return the words of the commands that the run's description offers."""
        reference = run.recorder.id[:12]
        names = [name for name in ("resume", "rerun") if name in self.support.features]
        commands: list[tuple[str, ...]] = [(name, reference) for name in names or ["compare"]]
        if (run.recorder.files / MODEL).exists():
            commands += model_commands(reference)
        return commands


def model_commands(reference: str) -> list[tuple[str, ...]]:
    return [("predict", reference, "INPUT"), ("export", reference, "DIR")]
