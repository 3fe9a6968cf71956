"""A run's legs. One ends wherever the run was given another length, or more time, and a rerun repeats each.

The schedule is fitted to the length, and every end is scored, so an extended run differs from a long one.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.training import CheckpointSettings
from orchestrator.engine.cadence import Cadence
from orchestrator.engine.progress import Progress
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking import tags


@dataclass(frozen=True)
class Leg:
    last_step: int
    total_steps: int | None  # the length that it trained towards; None for that of the stored config
    stopped_by: str | None

    @property
    def is_interrupted(self) -> bool:
        """Whether the next one took over in mid-run, with no evaluation to end this one."""
        return self.stopped_by is None and self.last_step < (self.total_steps or 0)


def earlier_legs(run_tags: Mapping[str, Any]) -> list[Leg]:
    return [Leg(*values) for values in json.loads(run_tags.get(tags.LEGS, "[]"))]


def legs_tag(legs: Sequence[Leg]) -> dict[str, str]:
    return {tags.LEGS: json.dumps([dataclasses.astuple(leg) for leg in legs])}


def tag_after(run_tags: Mapping[str, Any], progress: Progress) -> dict[str, str]:
    """With the leg that ends at this checkpoint. Ending it again, after a kill, changes nothing."""
    legs = [leg for leg in earlier_legs(run_tags) if leg.last_step <= progress.step]
    if not legs or legs[-1].last_step < progress.step:
        legs.append(Leg(progress.step, progress.total_steps, progress.stopped_by))
    return legs_tag(legs)


class LegCadence(Cadence):
    """Its time is up at the step where that of the leg was."""

    def __init__(self, leg: Leg, saving: CheckpointSettings, stop: Stop, ledger: TimeLedger) -> None:
        super().__init__(saving.every_steps, saving.every_seconds, stop, ledger)
        self._leg, self._progress = leg, Progress()

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self._progress = progress
        # A rerun that was killed at the very end of a leg must not pass it.
        if self.is_out_of_time():
            progress.stopped_by = "time"
        with super().running(progress):
            yield

    def is_out_of_time(self) -> bool:
        return self._leg.stopped_by == "time" and self._progress.step >= self._leg.last_step

    def steps_until_due(self, step: int) -> int | None:
        ahead = super().steps_until_due(step), max(self._leg.last_step - step, 0)
        return min(filter(None, ahead), default=None)
