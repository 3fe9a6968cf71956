"""Call the user's hooks at each evaluation."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.errors import UserError
from orchestrator.files import write_atomically
from orchestrator.tasks.base import Task
from orchestrator.tasks.evaluation_event import Evaluation
from orchestrator.training.callbacks.base import Logs, Periodic, Record
from orchestrator.training.progress import Progress

Hook = Callable[[Evaluation], None]


@dataclass
class Hooks(Periodic):
    hooks: Sequence[Hook]
    task: Task
    steps_per_epoch: int
    record: Record
    ledger: TimeLedger

    def on_due(self, progress: Progress, logs: Logs) -> None:
        step, states = progress.step, progress.hook_states
        states += [{} for _ in self.hooks[len(states) :]]
        for index, hook in enumerate(self.hooks):
            epoch = step / self.steps_per_epoch
            event = Evaluation(step, epoch, dict(logs), self.task, states[index], progress.finished)
            with self.ledger.phase("evaluation"):
                hook(event)
            # As a checkpoint would give it back, so that a hook sees the same with and without a resume.
            states[index] = json.loads(json.dumps(event.state, default=_as_list))
            if event.numbers:
                self.record.log_metrics(step, event.numbers)
            for name, content in event.files.items():
                write_atomically(self.record.files / name, content)
            if event.stops and not progress.finished:
                progress.stopped_by = "hook"
            logs |= event.numbers


def _as_list(value: object) -> object:
    if hasattr(value, "numpy"):
        value = value.numpy()
    if not hasattr(value, "tolist"):
        raise UserError(
            f"A hook's state must hold numbers, text, lists and dicts, not {type(value).__name__}."
        )
    return value.tolist()
