"""Settle, before the first step, how steps are run: with XLA or without, and in how many micro-batches.

It rehearses real steps and then puts every variable back.
"""

import hashlib
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from filelock import FileLock

from orchestrator.data.batches import Batches
from orchestrator.errors import RunFailed
from orchestrator.files import read_versioned, write_versioned
from orchestrator.tasks.base import count_weights
from orchestrator.terminal import note, warn
from orchestrator.training.cadence import rough_step_seconds
from orchestrator.training.progress import Progress
from orchestrator.training.state import TrainingState
from orchestrator.training.stepper import Stepper
from orchestrator.training.stop import Stop

FORMAT = 1
# What one XLA compilation must have to gain from, in seconds of training as `rough_step_seconds` counts them.
_REPAYS_AFTER_S = 3.0
# XLA's time as a share of the other's. It must win by a margin, which pays for compiling it.
_WIN, _HOPELESS = 0.95, 3.0
# A close race gets more rounds, so that noise seldom decides a run's bits.
_CLOSE_FROM, _CLOSE_TO = 0.7, 1.3
_TIMED_S, _LEAST_ROUNDS, _MOST_ROUNDS = 0.04, 3, 9


class Tuner:
    def __init__(self, stepper: Stepper, state: TrainingState, batches: Batches, stop: Stop) -> None:
        self._stepper, self._state, self._batches, self._stop = stepper, state, batches, stop
        self._before = state.snapshot(Progress())

    def fit_memory(self, can_accumulate: bool, jit: bool) -> None:
        """Make sure that a step runs, with XLA if it is wanted and takes the model."""
        stepper = self._stepper
        if jit and stepper.replicas > 1:
            note("XLA cannot compile a step across replicas, so this run goes without it.")
        stepper.uses_xla = jit and stepper.replicas == 1
        while True:
            try:
                if not (stepper.uses_xla and self._xla_works(warn)):
                    self._rehearse(1)
                return
            except tf.errors.ResourceExhaustedError:
                most = self._batches.size // stepper.replicas
                if not can_accumulate or stepper.micro_batches >= most:
                    raise RunFailed(
                        "The device has too little memory for one step.\n"
                        "Lower trainer.batch_size, or use a smaller model or trainer.precision=mixed_float16."
                    ) from None
                stepper.micro_batches = count = min(2 * stepper.micro_batches, most)
                warn(
                    f"out of device memory; each batch of {self._batches.size} now runs as "
                    f"{count} micro-batches (trainer.accumulate={count})."
                )

    def may_repay_xla(self, steps: int) -> bool:
        seconds = steps * rough_step_seconds(count_weights(self._stepper.task), self._batches.size)
        return self._stepper.replicas == 1 and seconds >= _REPAYS_AFTER_S * self._batches.shape_count() ** 2

    def choose_xla(self, choices: Path, device: str, can_accumulate: bool) -> None:
        """Time both ways, or repeat the choice that was made for this step and device before."""
        file = choices / f"{self._fingerprint(device)}.json"
        # Under a lock, so that trials which start together make one choice.
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                self.fit_memory(can_accumulate, jit=False)
                write_versioned(file, FORMAT, {"xla": self._xla_is_quicker()})
        self.fit_memory(can_accumulate, jit=read_versioned(file, FORMAT)["xla"])

    def _xla_is_quicker(self) -> bool:
        stepper = self._stepper
        count = max(1, min(stepper.capacity, int(_TIMED_S / self._rehearse(1))))
        stepper.uses_xla = True
        try:
            if not self._xla_works(note):
                return False
        except tf.errors.ResourceExhaustedError:
            return False
        shares: list[float] = []
        while len(shares) < _MOST_ROUNDS:
            seconds = {}
            for stepper.uses_xla in (False, True):
                seconds[stepper.uses_xla] = self._rehearse(count)
            shares.append(seconds[True] / seconds[False])
            share = statistics.median(shares)
            if share > _HOPELESS or (len(shares) >= _LEAST_ROUNDS and not _CLOSE_FROM < share < _CLOSE_TO):
                break
        return share < _WIN

    def _xla_works(self, say: Callable[[str], None]) -> bool:
        try:
            self._rehearse(1)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            lines = [line for line in error.message.splitlines() if line.strip()]
            telling = (line for line in lines if "unsupported" in line.lower() or "XLA" in line)
            cause = next(telling, lines[-1])
            say(f"XLA cannot compile this step, so the run goes without it: {cause.strip()[:200]}")
            self._stepper.uses_xla = False
        return self._stepper.uses_xla

    def _rehearse(self, most: int) -> float:
        """Returns the seconds that a step took."""
        stepper = self._stepper
        load = stepper.load(self._batches.take(0, most))
        if not stepper.is_compiled(load):
            stepper.trace(load)
            self._stop.wait_for(lambda: stepper.compile(load))
        started = time.perf_counter()
        try:
            done, _ = stepper.run(load, np.zeros(load.block.count), {})
            seconds = (time.perf_counter() - started) / done
        except tf.errors.OpError:
            self._state.restore(self._before)
            raise
        self._state.restore(self._before)
        return seconds

    def _fingerprint(self, device: str) -> str:
        graph = self._stepper.step.graph
        operations = Counter(
            f"{op.type}{[str(output.shape) for output in op.outputs]}" for op in graph.get_operations()
        )
        shapes = [tuple(variable.shape) for variable in self._state.all_variables()]
        described = sorted(operations.items()), shapes, self._batches.size, device, tf.__version__
        return hashlib.sha256(repr(described).encode()).hexdigest()[:24]
