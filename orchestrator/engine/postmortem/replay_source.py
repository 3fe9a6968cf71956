"""What a post-mortem needs of a training, from either front door."""

import bisect
import collections
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from orchestrator.data.batches import Block
from orchestrator.data.fields import Batch
from orchestrator.engine.callbacks.base import Callback
from orchestrator.engine.postmortem.culprits import Cell
from orchestrator.engine.postmortem.probe import StepProbe
from orchestrator.engine.progress import Progress
from orchestrator.engine.set_aside import ValuesAside
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import Stepper
from orchestrator.runtime.devices.budget import usable_memory
from orchestrator.store.checkpoints.file import KINDS, Checkpoint, DamagedCheckpoint, read_checkpoint

_MOST_CHANGES = 100_000
_TIMES_THE_WEIGHTS = 24  # up to eight copies at once, each with Adam's two moments


@dataclass(frozen=True)
class NamedRow:
    place: str  # as a message gives it
    record: dict[str, Any]  # as the finding stores it
    values: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Advice:
    """The remedies that are spelt otherwise in a config than in a script."""

    lower_the_rate: str
    precision: str  # what stands before a precision's name


class ReplaySource(Callback):
    """Follows a training, so that its steps can be run again. Steps are counted from 0 here.

    It keeps the first state until there is a checkpoint, and each change that a callback makes to the rates.

    Args:
        start_step: The first step, whose state is kept until a checkpoint exists. None turns replay off.
    """

    advice: ClassVar[Advice]

    def __init__(self, saver: Saver, stepper: Stepper, start_step: int | None) -> None:
        self.state = saver.state
        self.start_step = start_step
        self._checkpoints = saver.checkpoints
        self._stepper = stepper
        self._first_state: tuple[Progress, ValuesAside] | None = None
        self._changes: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_MOST_CHANGES)

    @property
    def has_rows(self) -> bool:
        """Return whether each array of a batch has one entry for each row."""
        return True

    @property
    def has_room(self) -> bool:
        """Return whether a replay fits in memory. Running out would end the process before its report."""
        trained = sum(4 * math.prod(each.shape) for each in self.state.all_variables() if each.trainable)
        return _TIMES_THE_WEIGHTS * trained < usable_memory()

    @property
    def first_step(self) -> int:
        """Return the earliest step whose batch can still be had."""
        return 0

    def batch(self, step: int) -> Batch | None:
        """Return the rows of a step before any augmentation, or None if they cannot be had."""
        raise NotImplementedError

    def run(self, step: int, most: int) -> tuple[int, bool]:
        """Train on up to `most` steps, and return how many, and whether their losses were finite."""
        raise NotImplementedError

    def probed_step(self, probe: StepProbe) -> Callable[[Batch, int], Mapping[str, Any]]:
        """Return a function of some rows and a step, which gives what `probe.watch` does."""
        raise NotImplementedError

    def name_rows(
        self, step: int, cells: Mapping[int, Sequence[Cell]], goes_on: Callable[[], bool]
    ) -> list[NamedRow]:
        """Name the rows whose offending cells are given, by the row's place in the step's batch."""
        raise NotImplementedError

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self._first_state = None
        if progress.step == self.start_step and self.has_room:
            with contextlib.suppress(OSError):  # a full disk is for the first checkpoint to report
                values = ValuesAside(self.state, self._checkpoints.path(0).parent)
                self._first_state = self._progress_at(progress.step), values
        yield

    def after_steps(self, progress: Progress, block: Block) -> None:
        if self._checkpoints.write_s:
            self._first_state = None

    def snapshot(self, step: int) -> Checkpoint:
        return self.state.snapshot(self._progress_at(step))

    def restore(self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS) -> None:
        self.state.restore(checkpoint, kinds)

    def starts(self, before: int) -> Iterator[Checkpoint]:
        """Yield the finite states from before this step, newest first."""
        for path in sorted(self._checkpoints.path(0).parent.glob("step-*.npz"), reverse=True):
            with contextlib.suppress(DamagedCheckpoint):
                checkpoint = read_checkpoint(path)
                if checkpoint.step < before and self.state.is_finite(checkpoint):
                    yield checkpoint
        if self._first_state:
            progress, values = self._first_state
            first = self.state.snapshot(progress, values.read)
            if self.state.is_finite(first):
                yield first

    def _progress_at(self, step: int) -> Progress:
        """Return what a snapshot of this step keeps beside the variables."""
        return Progress(step)

    def _note_rates(self, step: int, rates: Any) -> None:
        if not self._changes or self._changes[-1][1] != rates:
            self._changes.append((step, rates))

    def _rates_at(self, step: int, most: int) -> tuple[Any, int]:
        """Return what was noted for this step, and for how many of `most` steps it holds."""
        after = max(1, bisect.bisect_right(self._changes, step, key=lambda change: change[0]))
        if after < len(self._changes):
            most = min(most, self._changes[after][0] - step)
        _, rates = self._changes[after - 1]
        return rates, min(most, self._stepper.capacity)


def run_block(stepper: Stepper, block: Block, progress: Progress) -> None:
    """Train on a block outside the loop, and compile the step first if need be."""
    steps = stepper.load(block)
    if not stepper.is_compiled(steps):
        stepper.trace(steps)()
    stepper.run(steps, progress)


def first_batch(block: Block) -> Batch:
    return {name: values[0] for name, values in block.arrays.items()}
