"""Gather the next block of batches on another thread while the present one trains."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, Self

from orchestrator.data.batches import Block
from orchestrator.engine.progress import Progress
from orchestrator.engine.stepper import DeviceBlock, Stepper

_LONGEST_HEAD_START_S = 0.002


class BatchSource(Protocol):
    def take(self, step: int, most: int) -> Block:
        """Return the batches of up to `most` steps from `step` on. They all have one shape."""


class Feeder:
    """`steps_for_call(step, total_steps)` says how many steps a block that starts at `step` should have."""

    def __init__(
        self, batches: BatchSource, stepper: Stepper, steps_for_call: Callable[[int, int], int]
    ) -> None:
        self._batches = batches
        self._stepper = stepper
        self._steps_for_call = steps_for_call
        self._thread = ThreadPoolExecutor(1, "orchestrator-input")
        self._ahead: Future[DeviceBlock] | None = None
        self._taken_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def take(self, progress: Progress) -> DeviceBlock:
        """Return the block that starts at the present step. Blocks must be taken in order."""
        total = progress.total_steps
        if self._ahead:
            steps = self._ahead.result()
        else:
            steps = self._load(progress.step, self._steps_for_call(progress.step, total))
        self._ahead = None
        now = time.monotonic()
        head_start_s = min(_LONGEST_HEAD_START_S, (now - self._taken_at) / 10)
        self._taken_at = now
        step = progress.step + steps.block.count
        if step < total and not steps.block.is_barrier:
            self._ahead = self._thread.submit(
                self._load, step, self._steps_for_call(step, total), head_start_s
            )
        return steps

    def _load(self, step: int, count: int, head_start_s: float = 0.0) -> DeviceBlock:
        # Gathering holds the GIL, which the training thread needs until it has launched its steps.
        time.sleep(head_start_s)
        return self._stepper.load(self._batches.take(step, count))
