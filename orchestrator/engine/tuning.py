"""Choose, before the first step, whether steps use XLA and how many micro-batches they take.

The tuner rehearses real steps, and then puts every variable back.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from filelock import FileLock

from orchestrator.engine.cadence import Cadence
from orchestrator.engine.feeder import BatchSource
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import Stepper, StepPlan
from orchestrator.errors import RunFailed
from orchestrator.files import read_versioned, write_versioned
from orchestrator.mounts import lock_folder
from orchestrator.runtime.devices.memory import failed_allocation, is_out_of_memory
from orchestrator.terminal import note, warn

FORMAT = 1


def choice_file(folder: Path, step: Any, state: TrainingState, *circumstances: object) -> Path:
    """Return where the choice of XLA is kept for this step, under circumstances such as the device."""
    operations = step.graph.get_operations()
    counts = Counter(f"{op.type}{[str(output.shape) for output in op.outputs]}" for op in operations)
    shapes = [tuple(variable.shape) for variable in state.all_variables()]
    described = sorted(counts.items()), shapes, *circumstances, tf.__version__
    return folder / f"{hashlib.sha256(repr(described).encode()).hexdigest()[:24]}.json"


class Tuner:
    """Rehearses plans on the first of `batches`. `put_back` restores the variables after each rehearsal."""

    def __init__(
        self, stepper: Stepper, put_back: Callable[[], None], batches: BatchSource, cadence: Cadence
    ) -> None:
        self._stepper = stepper
        self._put_back = put_back
        self._batches = batches
        self._cadence = cadence

    def working_plan(self, plan: StepPlan) -> StepPlan:
        """Return `plan`, without XLA if that refuses the step, and with the micro-batches that fit."""
        most_micro_batches = self._stepper.step.most_micro_batches
        try:
            if not (plan.xla and self._xla_works(plan, warn)):
                plan = replace(plan, xla=False)
                self._rehearse(plan, 1)
            return plan
        except tf.errors.ResourceExhaustedError as error:
            if plan.micro_batches >= most_micro_batches:
                raise RunFailed(
                    f"The device has too little memory for one step: {failed_allocation(error)}\n"
                    "Lower the batch size, or use a smaller model or mixed precision (trainer.precision)."
                ) from None
        count = min(2 * plan.micro_batches, most_micro_batches)
        warn(f"out of device memory; each batch runs as {count} micro-batches (trainer.accumulate={count}).")
        return self.working_plan(replace(plan, micro_batches=count))

    def quickest_plan(self, plan: StepPlan, choice: Path) -> StepPlan:
        """Time `plan` with and without XLA, or repeat what the file `choice` says of an earlier race."""
        # Under a lock, so that trials which start together make one choice.
        with FileLock(lock_folder(choice.parent) / f"{choice.stem}.lock"):
            if not choice.exists():
                plan = self.working_plan(replace(plan, xla=False))
                write_versioned(choice, FORMAT, {"xla": self._xla_is_quicker(plan)})
        return self.working_plan(replace(plan, xla=read_versioned(choice, FORMAT)["xla"]))

    def _xla_is_quicker(self, plan: StepPlan) -> bool:
        try:
            return self._xla_works(replace(plan, xla=True), note) and self._cadence.prefers_xla(
                lambda xla, count: self._rehearse(replace(plan, xla=xla), count)
            )
        except tf.errors.ResourceExhaustedError:
            return False

    def _xla_works(self, plan: StepPlan, say: Callable[[str], None]) -> bool:
        try:
            self._rehearse(plan, 1)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            lines = [line for line in error.message.splitlines() if line.strip()]
            telling = (line for line in lines if "unsupported" in line.lower() or "XLA" in line)
            cause = next(telling, lines[-1])
            say(f"XLA cannot compile this step, so the run goes without it: {cause.strip()[:200]}")
            return False
        return True

    def _rehearse(self, plan: StepPlan, most: int) -> float:
        """Return the seconds that a step took."""
        stepper = self._stepper.with_plan(plan)
        clock = self._cadence.ledger.clock
        steps = stepper.load(self._batches.take(0, min(most, stepper.capacity)))
        if not stepper.is_compiled(steps):
            self._cadence.stop.wait_for(stepper.trace(steps))
        progress = Progress()
        started = clock()
        try:
            with contextlib.suppress(Diverged):  # the run itself reports that, at its own step
                stepper.run(steps, progress)
            return (clock() - started) / progress.step
        except tf.errors.OpError as error:
            if not is_out_of_memory(error):
                raise
            raise tf.errors.ResourceExhaustedError(None, None, error.message) from None
        finally:
            self._put_back()
