"""Gather the next block on another thread while the present one trains."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from orchestrator.data.batches import Batches
from orchestrator.data.fields import Batch
from orchestrator.training.cadence import Cadence
from orchestrator.training.stepper import Load, Stepper

# Long enough that Python's share vanishes, and short enough for the progress bar and Ctrl-C.
_CALL_SECONDS = 0.25
_MOST_STEPS, _MOST_BYTES = 1000, 8 << 20
_LONGEST_HEAD_START_S = 0.002


def block_capacity(example: Batch, cadence: Cadence, steps_per_epoch: int) -> int:
    by_size = _MOST_BYTES // max(1, sum(values.nbytes for values in example.values()))
    return max(1, min(_MOST_STEPS, by_size, steps_per_epoch, cadence.log_every, cadence.eval_every))


class Feeder:
    def __init__(self, batches: Batches, stepper: Stepper, cadence: Cadence) -> None:
        self._batches, self._stepper, self._cadence = batches, stepper, cadence
        self._thread = ThreadPoolExecutor(1, "orchestrator-input")
        self._ahead: Future[Load] | None = None
        self._steps_a_call = 1
        self._head_start_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def take(self, step: int) -> Load:
        """Steps must be taken in order."""
        load = (self._ahead or self._gather(step)).result()
        following = step + load.block.count
        self._ahead = self._gather(following) if following < self._cadence.total_steps else None
        return load

    def adapt(self, steps: int, seconds: float) -> None:
        fitting = _CALL_SECONDS * steps / max(seconds, 1e-6)
        self._steps_a_call = max(1, int(min(fitting, self._stepper.capacity, 8 * self._steps_a_call)))
        self._head_start_s = min(_LONGEST_HEAD_START_S, seconds / 10)

    def _gather(self, step: int) -> Future[Load]:
        until_due = self._cadence.steps_until_due(step)
        calls = -(-until_due // self._steps_a_call)
        count = -(-until_due // calls)  # even calls, rather than full ones and a remnant
        return self._thread.submit(self._load, step, count)

    def _load(self, step: int, count: int) -> Load:
        # Gathering holds the GIL, which the training thread needs until it has launched its steps.
        time.sleep(self._head_start_s)
        return self._stepper.load(self._batches.take(step, count))
