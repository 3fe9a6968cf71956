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

    To end the training, set `progress.stopped_by`.

    Attributes:
        follows_evaluation: Whether `on_due` is called at each evaluation, with its scores.
        can_be_cut_short: Whether `on_due` changes nothing until it is done. If the user's code hangs in
            there, the state can then be saved.
        needs_snapshot: Whether the loop keeps the state from before this step's first `on_due`, for that.
    """

    follows_evaluation = False
    can_be_cut_short = False
    needs_snapshot = False

    def steps_until_due(self, step: int) -> int | None:
        """Return the most steps that the loop may run from `step` before it returns to Python, if any."""
        return None

    def is_due(self, progress: Progress) -> bool:
        """Return whether to call `on_due` at this step."""
        return False

    def allows_ending(self) -> bool:
        """Return whether a time budget that is spent may end the training at this step."""
        return True

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        """Enclose the whole loop. In a resumed run, `progress` is that of the checkpoint."""
        yield

    def before_steps(self, progress: Progress) -> None:
        """Act before each call of the compiled loop."""

    def after_steps(self, progress: Progress, block: Block) -> None:
        """Act after each call, which has trained on `block`."""

    def on_due(self, progress: Progress, logs: Logs) -> None:
        """Act on a step that is due. `logs` has the scores of earlier callbacks, and may be added to."""

    def before_saving(self, progress: Progress) -> None:
        """Act before each checkpoint is taken."""


class StatefulCallback(Callback):
    """A callback whose state each checkpoint holds, under a `state_name` of its own."""

    state_name: str

    def state(self) -> Any:
        """Return what must survive a resume, as JSON values and NumPy arrays."""

    def restore(self, state: Any) -> None:
        """Go back to what `state` returned. In a resumed run, this comes before `running`."""


class Evaluator(Callback):
    """Gives a run its scores whenever it is due. Those that follow an evaluation are then due too."""

    def evaluate(self, progress: Progress) -> Logs:
        """Record the scores, and return them under their logged names, such as `val/loss`."""
        raise NotImplementedError

    def on_due(self, progress: Progress, logs: Logs) -> None:
        logs |= self.evaluate(progress)


@dataclass
class Periodic(Callback):
    """Due at each multiple of `every` steps, and at the last step."""

    every: int

    def steps_until_due(self, step: int) -> int:
        return self.every - step % self.every

    def is_due(self, progress: Progress) -> bool:
        return progress.step % self.every == 0 or progress.finished
