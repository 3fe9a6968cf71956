"""Run a training's steps again, and find the first that goes wrong."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from orchestrator.data.fields import Batch
from orchestrator.engine.postmortem.probe import Observation, StepProbe
from orchestrator.engine.postmortem.replay_source import ReplaySource
from orchestrator.store.checkpoints.file import Checkpoint

_CALL_SECONDS = 0.5  # between two looks at the time limit
_NEIGHBOURS = (-1, -2, 1)
_PLAIN_SPREAD = 0.05


class Replay:
    """Runs steps again. `check` is called before each piece of work, and raises if that is not to be done."""

    def __init__(self, source: ReplaySource, check: Callable[[], None]) -> None:
        self.source = source
        self._check = check
        self.had_finite_loss = True  # in the last call of `advance`
        self._steps_a_call = 1
        self._probes: dict[bool, tuple[StepProbe, Callable]] = {}

    def advance(self, start: Checkpoint, to: int) -> Checkpoint | None:
        """Return the state after `to` steps, or None if a loss on the way or a weight is not finite."""
        self.source.restore(start)
        self.had_finite_loss = True
        step = start.step
        while step < to:
            self._check()
            started = time.monotonic()
            done, self.had_finite_loss = self.source.run(step, min(to - step, self._steps_a_call))
            if not self.had_finite_loss:
                return None
            fitting = _CALL_SECONDS * done / max(time.monotonic() - started, 1e-6)
            self._steps_a_call = max(1, int(min(fitting, 8 * self._steps_a_call)))
            step += done
        reached = self.source.snapshot(to)
        if self.source.state.is_finite(reached):
            return reached
        return None

    def last_good(self, good: Checkpoint, end: int, is_good: Callable[[Checkpoint], bool]) -> Checkpoint:
        """Return the state before the first step that leads to a bad one, or else the state at `end`.

        Each try goes half of the way that is left, so that all of them cost about one pass.
        """
        bad = end
        while good.step < end:
            target = good.step + max(1, (bad - good.step) // 2)
            reached = self.advance(good, target)
            if reached and is_good(reached):
                good = reached
                if target >= bad:
                    bad = end  # finite losses may have overflowed only in their sum over several steps
            elif target == good.step + 1:
                break
            else:
                bad = target
        return good

    def observe(self, state: Checkpoint, batch: Batch, in_float32: bool = False) -> Observation:
        """Probe the step from `state` on, with these rows."""
        self._check()
        if in_float32 not in self._probes:
            probe = StepProbe(self.source.state.optimizers, in_float32)
            self._probes[in_float32] = probe, self.source.probed_step(probe)
        probe, step = self._probes[in_float32]
        self.source.restore(state, ("model", "other"))
        return probe.read(step(batch, state.step))

    def norm(self, state: Checkpoint, batch: Batch | None = None) -> float | None:
        """Return the gradient's norm if it is known and finite, by default for the step's own batch."""
        batch = batch or self.source.batch(state.step)
        if not batch:
            return None
        norm = self.observe(state, batch).norm
        if norm is None or not math.isfinite(norm):
            return None
        return norm

    def neighbours(self, step: int) -> Iterator[Batch]:
        return filter(None, (self.source.batch(step + offset) for offset in _NEIGHBOURS))

    def with_plain_weights(self, state: Checkpoint, seed: int) -> Checkpoint:
        """Return the state with small random weights, with which nothing saturates or overflows."""
        generator = np.random.default_rng(seed)
        return self._with_weights(
            state, lambda old, *_: generator.standard_normal(old.shape, np.float32) * _PLAIN_SPREAD
        )

    def between(self, state: Checkpoint, later: Checkpoint, share: float) -> Checkpoint:
        """Return `state` with its weights moved this share of the way to those of `later`."""
        return self._with_weights(state, lambda old, owner, at: old + share * (later.arrays[owner][at] - old))

    def largest_weight(self, state: Checkpoint) -> float:
        sizes = (np.abs(state.arrays[owner][at]).max(initial=0) for owner, at in self._trained())
        return float(max(sizes, default=0))

    def _with_weights(self, state: Checkpoint, new: Callable[[np.ndarray, str, int], Any]) -> Checkpoint:
        arrays = {owner: list(own) for owner, own in state.arrays.items()}
        for owner, at in self._trained():
            arrays[owner][at] = np.asarray(new(arrays[owner][at], owner, at), arrays[owner][at].dtype)
        return dataclasses.replace(state, arrays=arrays)

    def _trained(self) -> Iterator[tuple[str, int]]:
        for owner, variables in self.source.state.variables.items():
            if owner.startswith("model/"):
                yield from ((owner, at) for at, variable in enumerate(variables) if variable.trainable)
