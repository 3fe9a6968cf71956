"""The executor that trains a group's runs in turn, in this process."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.jobs.run import run
from orchestrator.jobs.supervision import Controls
from orchestrator.jobs.sweeps.group import Group
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.terminal import note


@dataclass
class ThisProcess:
    """A run's error reaches the caller, and setting `stop` acts like a signal."""

    stop: threading.Event | None = None
    slots: int = 1

    def train(self, group: Group, due: Sequence[TrialRecord]) -> None:
        waiting = iter([trial for trial in due if not trial.ended])
        while not group.is_ending and (trial := next(waiting, None) or group.propose()):
            spec = group.spec_of(trial)
            note(f"Training {spec.name}.")
            group.on_result(trial, run(spec, Controls(self.stop)))
