"""Run a training's steps again, and find the first that goes wrong."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from orchestrator.data.fields import Batch
from orchestrator.engine.postmortem.course import Course
from orchestrator.engine.postmortem.probe import Observation, StepProbe
from orchestrator.store.checkpoints.file import Checkpoint

_CALL_SECONDS = 0.5  # between two looks at the time limit
_NEIGHBOURS = (-1, -2, 1)
_PLAIN_SPREAD = 0.05


class Replay:
    """`check` is called before each piece of work, and raises if that is not to be done."""

    def __init__(self, course: Course, check: Callable[[], None]) -> None:
        self.course, self._check = course, check
        self.had_finite_loss = True  # in the last call of `advance`
        self._steps_a_call = 1
        self._probes: dict[bool, tuple[StepProbe, Callable]] = {}

    def advance(self, start: Checkpoint, to: int) -> Checkpoint | None:
        """The state after `to` steps. None if a loss on the way or a weight is not finite."""
        self.course.restore(start)
        step, self.had_finite_loss = start.step, True
        while step < to:
            self._check()
            started = time.monotonic()
            done, self.had_finite_loss = self.course.run(step, min(to - step, self._steps_a_call))
            if not self.had_finite_loss:
                return None
            fitting = _CALL_SECONDS * done / max(time.monotonic() - started, 1e-6)
            step, self._steps_a_call = step + done, max(1, int(min(fitting, 8 * self._steps_a_call)))
        reached = self.course.snapshot(to)
        return reached if self.course.state.is_finite(reached) else None

    def last_good(self, good: Checkpoint, end: int, is_good: Callable[[Checkpoint], bool]) -> Checkpoint:
        """The state before the first step that leads to a bad one, or the state at `end` if none does.

        Each try goes half of the way that is left, so that all of them cost about one pass.
        """
        bad = end
        while good.step < end:
            target = good.step + max(1, (bad - good.step) // 2)
            reached = self.advance(good, target)
            if reached and is_good(reached):
                # Finite losses may have overflowed only in their sum over several steps.
                good, bad = reached, end if target >= bad else bad
            elif target == good.step + 1:
                break
            else:
                bad = target
        return good

    def observe(self, state: Checkpoint, batch: Batch, in_float32: bool = False) -> Observation:
        """The step from `state` on, with these rows."""
        self._check()
        if in_float32 not in self._probes:
            probe = StepProbe(self.course.state.optimizers, in_float32)
            self._probes[in_float32] = probe, self.course.probed_step(probe)
        probe, step = self._probes[in_float32]
        self.course.restore(state, ("model", "other"))
        return probe.read(step(batch, state.step))

    def norm(self, state: Checkpoint, batch: Batch | None = None) -> float | None:
        """Of the gradient, by default for the step's own batch. None if it is not finite, or not known."""
        batch = batch or self.course.batch(state.step)
        norm = self.observe(state, batch).norm if batch else None
        return norm if norm is not None and math.isfinite(norm) else None

    def neighbours(self, step: int) -> Iterator[Batch]:
        return filter(None, (self.course.batch(step + offset) for offset in _NEIGHBOURS))

    def with_plain_weights(self, state: Checkpoint, seed: int) -> Checkpoint:
        """Small random ones, with which nothing saturates or overflows by itself."""
        generator = np.random.default_rng(seed)
        return self._with_weights(
            state, lambda old, *_: generator.standard_normal(old.shape, np.float32) * _PLAIN_SPREAD
        )

    def between(self, state: Checkpoint, later: Checkpoint, share: float) -> Checkpoint:
        """`state`, with its weights moved this share of the way to those of `later`."""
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
        for owner, variables in self.course.state.variables.items():
            if owner.startswith("model/"):
                yield from ((owner, at) for at, variable in enumerate(variables) if variable.trainable)
