"""The protocol between the loop and its callbacks."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from orchestrator.data.batches import Block
from orchestrator.engine.progress import Progress

Logs = dict[str, float]


class Record(Protocol):
    """Where callbacks write. A run's `tracking.recorder.Recorder` is one."""

    files: Path  # whatever is put here becomes an artifact

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def set_tags(self, values: Mapping[str, Any]) -> None: ...


class Callback:
    """Override the methods that you need. They run eagerly, in the order of the loop's list.

    State that must survive a resume belongs in `progress.callback_states`, under a key of your own. It may
    hold JSON values and NumPy arrays. To end the run, set `progress.stopped_by`.
    """

    # These say what can be saved if the user's code hangs inside `on_due`. With neither, nothing can.
    can_be_cut_short = False  # it changes nothing until it is done
    needs_snapshot = False  # the loop keeps the state from before this step's first `on_due`

    def steps_until_due(self, step: int) -> int | None:
        """The most steps that the loop may run from `step` before it returns to Python; None for any."""
        return None

    def is_due(self, progress: Progress) -> bool:
        """Whether to call `on_due` at this step."""
        return False

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        """Around the whole loop. In a resumed run, `progress` is that of the checkpoint."""
        yield

    def before_steps(self, progress: Progress) -> None:
        """Before each call of the compiled loop."""

    def after_steps(self, progress: Progress, block: Block) -> None:
        """After each call, which has trained on `block`."""

    def on_due(self, progress: Progress, logs: Logs) -> None:
        """`logs` has the scores that earlier callbacks gave at this step, and may be added to."""

    def before_saving(self, progress: Progress) -> None:
        """Bring `progress.callback_states` up to date."""


@dataclass
class Periodic(Callback):
    """Due at each multiple of `every` steps, and at the last step."""

    every: int

    def steps_until_due(self, step: int) -> int:
        return self.every - step % self.every

    def is_due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.finished
