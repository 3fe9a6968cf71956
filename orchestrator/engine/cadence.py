"""Every decision that depends on a clock or a signal, so that one worker can make them for all."""

import contextlib
import copy
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from orchestrator.engine.progress import Progress
from orchestrator.errors import Stopped
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.signals.stop import Stop

# Long enough that Python's share vanishes, and short enough for the progress bar and Ctrl-C.
_CALL_SECONDS = 0.25
# New best weights are written this soon, so that an unfinished run can be used. Large ones wait longer, so
# that writing them takes no more than this share of the time.
_BEST_WRITTEN_WITHIN_S = 3.0
_BEST_WRITING_SHARE = 0.005
# XLA's time as a share of the other's. It must win by a margin, which pays for compiling it.
_XLA_WINS = 0.95
# A close race gets more rounds, so that noise seldom decides a run's bits.
_CLOSE_FROM = 0.7
_CLOSE_TO = 1.3
_TIMED_S = 0.04
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 9
# No round starts after this long. A large model's round takes seconds, with putting its variables back.
_RACE_S = 4.0


@dataclass(frozen=True)
class TimeBudget:
    """The minutes that a run or a sweep may take by its ledger. `revoked` is how a sweep ends a trial's."""

    minutes: float | None = None
    revoked: threading.Event | None = None

    def is_spent(self, ledger: TimeLedger) -> bool:
        if self.revoked and self.revoked.is_set():
            return True
        return self.minutes is not None and sum(ledger.seconds().values()) >= 60 * self.minutes


@dataclass(frozen=True)
class Segment:
    """A stretch of a run's steps under one set of values. A run's schedule is a sequence of them.

    Attributes:
        until: Its last step. None leaves the end to the run.
        values: The settings, by dotted key, that differ from the run's config during it.
        pauses: Whether the loop saves and raises `Paused` at that step.
        stopped_by: Why the run is to end early there. "time" and "pruning" are brought about, and
            other causes follow from the config.
    """

    until: int | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    pauses: bool = False
    stopped_by: str | None = None


class Paused(Stopped):
    """The run has evaluated, logged and saved at `step`. To go on from there is an ordinary resume."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step


class Cadence:
    """Decides how many steps a call runs, when to save, when to stop, and whether XLA is the quicker.

    Args:
        save_every: Steps between checkpoints, or None.
        save_every_s: Seconds between checkpoints, or None.
        stop: Tells of signals.
        ledger: The clock, which also keeps the time that each phase took.
        budget: Ends the run when its time is up.
    """

    def __init__(
        self,
        save_every: int | None = None,
        save_every_s: float | None = None,
        stop: Stop | None = None,
        ledger: TimeLedger | None = None,
        budget: TimeBudget | None = None,
    ) -> None:
        self.stop = stop or Stop()
        self.ledger = ledger or TimeLedger()
        self._save_every = save_every
        self._save_every_s = save_every_s
        self._budget = budget or TimeBudget()
        self._steps_a_call = 1.0
        self._saved_at = 0.0
        self._stepping_s = 0.0
        self._segment = Segment()
        self._progress = Progress()

    def for_segment(self, segment: Segment, ledger: TimeLedger) -> Self:
        """Return a cadence like this one, which ends as the segment does and runs on the clock `ledger`."""
        other = copy.copy(self)
        other._segment = segment
        other.ledger = ledger
        return other

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        """Enclose the loop, in which a signal waits for the next save."""
        self._saved_at = self.ledger.clock()
        self._stepping_s = self._seconds_stepping()
        self._progress = progress
        # A run that is restored at the very end of its segment must not pass it.
        if self._segment.stopped_by == "time" and self.is_out_of_time():
            progress.stopped_by = "time"
        if self._segment.stopped_by == "pruning" and self._is_at_pause(progress):
            progress.stopped_by = "pruning"
        with self.stop.deferred():
            yield

    def raise_if_stopping(self, progress: Progress) -> None:
        """Raise `Stopped` for a signal or a pause. The loop calls this between calls, and then saves."""
        self.stop.raise_if_requested()
        if self._is_at_pause(progress):
            raise Paused(progress.step)

    def is_out_of_time(self) -> bool:
        if self._segment.stopped_by == "time":
            return self._progress.step >= (self._segment.until or 0)
        return self._budget.is_spent(self.ledger)

    def steps_until_due(self, step: int) -> int | None:
        ahead = []
        if self._save_every:
            ahead.append(self._save_every - step % self._save_every)
        if self._segment.until and self._segment.until > step:  # input is read past the segment's end
            ahead.append(self._segment.until - step)
        return min(ahead, default=None)

    def steps_for_call(self, until_due: int, most: int) -> int:
        calls = -(-until_due // max(1, int(min(self._steps_a_call, most))))
        return -(-until_due // calls)  # even calls, rather than full ones and a remnant

    def adapt(self, steps: int) -> None:
        """Learn the pace from a call that has just run this many steps."""
        before = self._stepping_s
        self._stepping_s = self._seconds_stepping()
        fitting = _CALL_SECONDS * steps / max(self._stepping_s - before, 1e-6)
        self._steps_a_call = min(fitting, 8 * max(1, self._steps_a_call))

    def save_due(self, progress: Progress, has_new_best: bool, write_s: float) -> bool:
        """Return whether to save now, given the last save's seconds. A yes restarts the interval."""
        unsaved_s = self.ledger.clock() - self._saved_at
        is_due = (
            progress.finished
            or (self._save_every is not None and progress.step % self._save_every == 0)
            or (self._save_every_s is not None and unsaved_s >= self._save_every_s)
            or (has_new_best and unsaved_s >= max(_BEST_WRITTEN_WITHIN_S, write_s / _BEST_WRITING_SHARE))
        )
        if is_due:
            self._saved_at = self.ledger.clock()
        return is_due

    def prefers_xla(self, step_seconds: Callable[[bool, int], float]) -> bool:
        """Race both ways. `step_seconds(xla, count)` rehearses up to `count` steps, and gives one's time."""
        count = max(1, int(_TIMED_S / step_seconds(False, 1)))
        shares: list[float] = []
        deadline = self.ledger.clock() + _RACE_S
        while not shares or (len(shares) < _MOST_ROUNDS and self.ledger.clock() < deadline):
            without = step_seconds(False, count)
            shares.append(step_seconds(True, count) / without)
            share = statistics.median(shares)
            if len(shares) >= _LEAST_ROUNDS and not _CLOSE_FROM < share < _CLOSE_TO:
                break
        return share < _XLA_WINS

    def _is_at_pause(self, progress: Progress) -> bool:
        if not self._segment.pauses or progress.finished:
            return False
        return progress.reviewed_step >= (self._segment.until or 0)

    def _seconds_stepping(self) -> float:
        seconds = self.ledger.seconds()
        return seconds["input"] + seconds["compute"]
