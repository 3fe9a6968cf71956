"""Whether the gradient's norm had grown before the fault, and from which step on."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.engine.postmortem.replay import Replay
from orchestrator.store.checkpoints.file import Checkpoint

# Norms differ from batch to batch, and late in a run they may be tiny. An explosion goes far beyond both.
FACTOR, _LEAST_USUAL = 100, 1.0
_UPDATE_SHARES = (0.5, 0.1, 0.01)
_LEAST_STEPS_SEEN = 10


class Rise(NamedTuple):
    """Steps are counted from 1."""

    what: str
    first_step: int
    before: float
    last_step: int
    after: float


class Growth:
    """`starts` are earlier states, newest first. The oldest shows what is usual."""

    def __init__(self, replay: Replay, starts: Sequence[Checkpoint]) -> None:
        self._replay, self._calm = replay, starts[-1]
        self.norms: dict[int, float] = {}  # by the state's step
        self._last_two: list[Checkpoint] = []
        # Of several batches, as the first may hold the very row that is to blame.
        batches = [replay.course.batch(self._calm.step), *replay.neighbours(self._calm.step)]
        usual = [norm for batch in batches if batch and (norm := replay.norm(self._calm, batch)) is not None]
        self.usual, self.usual_step = min(usual, default=None), self._calm.step
        self.limit = FACTOR * max(self.usual or 0, _LEAST_USUAL)
        for start in starts[::-1]:
            self.note(start)

    def note(self, state: Checkpoint) -> bool:
        """Give it the good states in order. Returns True, so that `last_good` can call it."""
        self._last_two = [*self._last_two[-1:], state]
        if self._is_calm(state) and max(self.norms.values(), default=0) <= self.limit:
            self._calm = state
        return True

    def knows_what_is_usual(self, step: int) -> bool:
        """An overflow may have built up before the oldest checkpoint, if that is a recent one."""
        return self.usual_step == self._replay.course.begins_at or step - self.usual_step >= _LEAST_STEPS_SEEN

    def of_norm(self, step: int, norm: float | None) -> Rise | None:
        """If this norm, of the state at `step`, is beyond the limit."""
        if norm is None or self.usual is None or norm <= self.limit:
            return None
        return Rise("gradient's norm", self.usual_step + 1, self.usual, step + 1, norm)

    def so_far(self) -> Rise | None:
        """By the latest norm that was measured on the way."""
        return self.of_norm(*max(self.norms.items())) if self.norms else None

    def leading_to(self, state: Checkpoint) -> Rise | None:
        """Up to the last state that was noted, whose own norm may be too large to have a value."""
        replay = self._replay
        if rise := self.of_norm(state.step, self.norms.get(state.step)):
            return rise
        earlier = [each for each in self._last_two if each.step < state.step]
        if not (previous := earlier and replay.advance(earlier[-1], state.step - 1)):
            return None
        self._is_calm(previous)
        if rise := self.of_norm(previous.step, self.norms.get(previous.step)):
            return rise
        # One update can be enough, as in front of an exponential. Its own batch is known to be sound.
        for share in _UPDATE_SHARES:
            if rise := self.of_norm(state.step, replay.norm(replay.between(previous, state, share))):
                return rise
        before, after = replay.largest_weight(previous), replay.largest_weight(state)
        is_leap = after > FACTOR * max(before, 1)
        return Rise("largest weight", state.step, before, state.step + 1, after) if is_leap else None

    def onset(self, end: int) -> Checkpoint:
        """The first state up to `end` whose own batch gives a norm beyond the limit."""
        wild = min([end, *(step for step, norm in self.norms.items() if norm > self.limit)])
        if self._calm.step >= wild:
            return self._calm
        calm = self._replay.last_good(self._calm, wild, self._is_calm)
        return (calm.step < wild and self._replay.advance(calm, calm.step + 1)) or calm

    def _is_calm(self, state: Checkpoint) -> bool:
        if (norm := self._replay.norm(state)) is not None:
            self.norms[state.step] = norm
        return norm is not None and norm <= self.limit
