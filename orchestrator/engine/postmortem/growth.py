"""Whether the gradient's norm had grown before the fault, and from which step on."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.engine.postmortem.replay import Replay
from orchestrator.store.checkpoints.file import Checkpoint

# Norms differ from batch to batch, and late in a run they may be tiny. An explosion goes far beyond both.
FACTOR = 100
_LEAST_USUAL = 1.0
_UPDATE_SHARES = (0.5, 0.1, 0.01)
_LEAST_STEPS_SEEN = 10


class Rise(NamedTuple):
    """A quantity at two steps, which are counted from 1."""

    what: str
    first_step: int
    before: float
    last_step: int
    after: float


class Growth:
    """Measures the gradient's norm along a replay.

    Args:
        starts: Earlier states, newest first. The oldest shows what is usual.
    """

    def __init__(self, replay: Replay, starts: Sequence[Checkpoint]) -> None:
        self._replay = replay
        self._calm = starts[-1]
        self._norms: dict[int, float] = {}  # by the state's step
        self._last_two: list[Checkpoint] = []
        self._usual_step = self._calm.step
        # Of several batches, as the first may hold the very row that is to blame.
        batches = [replay.source.batch(self._usual_step), *replay.neighbours(self._usual_step)]
        norms = [replay.norm(self._calm, batch) for batch in batches if batch]
        self.usual = min((norm for norm in norms if norm is not None), default=None)
        self.limit = FACTOR * max(self.usual or 0, _LEAST_USUAL)
        for start in reversed(starts):
            self.note(start)

    def note(self, state: Checkpoint) -> bool:
        """Take in the next finite state. Returns True, so that `last_good` can call it."""
        self._last_two = [*self._last_two[-1:], state]
        if self._is_calm(state) and max(self._norms.values()) <= self.limit:
            self._calm = state
        return True

    def knows_what_is_usual(self, step: int) -> bool:
        """Return False if the oldest checkpoint is so recent that an overflow may have built up before it."""
        is_from_start = self._usual_step == self._replay.source.start_step
        return is_from_start or step - self._usual_step >= _LEAST_STEPS_SEEN

    def of_norm(self, step: int, norm: float | None) -> Rise | None:
        """Return the rise to this norm, of the state at `step`, if it is beyond the limit."""
        if norm is None or self.usual is None or norm <= self.limit:
            return None
        return Rise("gradient's norm", self._usual_step + 1, self.usual, step + 1, norm)

    def so_far(self) -> Rise | None:
        """Return the rise to the latest norm that was measured on the way."""
        return self._measured_at(max(self._norms, default=0))

    def leading_to(self, state: Checkpoint) -> Rise | None:
        """Return the rise to the last noted state, whose own norm may be too large to have a value."""
        replay = self._replay
        if rise := self._measured_at(state.step):
            return rise
        earlier = [each for each in self._last_two if each.step < state.step]
        if not earlier:
            return None
        previous = replay.advance(earlier[-1], state.step - 1)
        if not previous:
            return None
        self._is_calm(previous)
        if rise := self._measured_at(previous.step):
            return rise
        # One update can be enough, as in front of an exponential. Its own batch is known to be sound.
        for share in _UPDATE_SHARES:
            if rise := self.of_norm(state.step, replay.norm(replay.between(previous, state, share))):
                return rise
        before = replay.largest_weight(previous)
        after = replay.largest_weight(state)
        if after > FACTOR * max(before, 1):
            return Rise("largest weight", state.step, before, state.step + 1, after)
        return None

    def onset(self, end: int) -> Checkpoint:
        """Return the first state up to `end` whose own batch gives a norm beyond the limit."""
        wild = min([end, *(step for step, norm in self._norms.items() if norm > self.limit)])
        calm = self._replay.last_good(self._calm, wild, self._is_calm)
        if calm.step >= wild:
            return calm
        return self._replay.advance(calm, calm.step + 1) or calm

    def _measured_at(self, step: int) -> Rise | None:
        return self.of_norm(step, self._norms.get(step))

    def _is_calm(self, state: Checkpoint) -> bool:
        """Measure and note the state's norm, and return whether it is within the limit."""
        norm = self._replay.norm(state)
        if norm is None:
            return False
        self._norms[state.step] = norm
        return norm <= self.limit
