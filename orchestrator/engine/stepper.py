"""Run many optimizer steps in one call, with no Python between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.engine.compiled_loop import compiled_loop
from orchestrator.engine.progress import Progress
from orchestrator.engine.steps.base import Step
from orchestrator.engine.xla_tracing import needs_xla_trace
from orchestrator.runtime.devices.memory import is_out_of_memory

StepKind = TypeVar("StepKind", bound=Step)


@dataclass(frozen=True)
class StepPlan:
    """How steps are computed. Both choices change the bits, as the number of steps in a call never does."""

    xla: bool = False
    micro_batches: int = 1


@dataclass(frozen=True)
class LoopForm:
    """Tells one traced loop from another."""

    signature: Any
    uses_xla: bool = False
    rows: int | None = None


@dataclass(frozen=True)
class DeviceBlock:
    """A block as the compiled loop takes it."""

    block: Block
    inputs: Any
    form: LoopForm
    shape: tuple  # one not seen before has to be compiled; without XLA, all shapes are one


class Stepper(Generic[StepKind]):
    """Traces a step and the loops around it as they are needed, and runs them.

    Attributes:
        capacity: The most steps in one call. It may be lowered, since XLA pads each block to it.
        is_tuned: Whether the plan has been settled, by an earlier training with this stepper.
        logs: What the last step has returned, if it keeps its own metrics.
    """

    def __init__(self, step: StepKind) -> None:
        self.step = step
        self.capacity = step.most_steps
        self.plan = StepPlan()
        self.is_tuned = False
        self.logs: Any = {}
        self._traces: dict[tuple[Any, bool], Any] = {}
        self._loops: dict[LoopForm, Callable] = {}
        self._compiled: set[tuple[LoopForm, tuple]] = set()

    def with_plan(self, plan: StepPlan) -> Self:
        """Return a stepper over the same variables and traces."""
        other = copy.copy(self)
        other.plan = plan
        return other

    def limit_blocks(self, most: int | None) -> None:
        self.capacity = min(self.step.most_steps, most or self.step.most_steps)

    def traced_step(self, signature: Any = None, for_xla: bool = False) -> Any:
        """Return the step as a concrete function, for a full batch unless a signature is given."""
        signature = signature or self.step.signature(None, self.plan.micro_batches)
        if (signature, for_xla) not in self._traces:
            self._traces[signature, for_xla] = self.step.trace(signature, for_xla)
        return self._traces[signature, for_xla]

    def step_for_xla(self, signature: Any = None) -> Any:
        """Return the step in a form that XLA can compile as part of a loop."""
        return self.traced_step(signature, for_xla=needs_xla_trace(self.traced_step(signature)))

    def retrace(self) -> Any:
        """Trace the step anew, from the values that its Python objects hold now."""
        self._traces.clear()
        return self.traced_step()

    def loop(self, form: LoopForm) -> Callable:
        if form not in self._loops:
            step = self.traced_step(form.signature)
            if not form.uses_xla:
                self._keep_loop(form, step, uses_xla=False)
            elif self.step.suits_compiled_loop(step):
                self._keep_loop(form, self.step_for_xla(form.signature), uses_xla=True)
            else:
                self._keep_loop_of_compiled_steps(form)
        return self._loops[form]

    def load(self, block: Block) -> DeviceBlock:
        """Check and convert a block. This runs on the input thread."""
        uses_xla = self.plan.xla and self.step.repays_xla(block)
        signature = self.step.signature(block, self.plan.micro_batches)
        form = LoopForm(signature, uses_xla, self.step.known_rows(block))
        if not uses_xla:
            return DeviceBlock(block, self.step.load(block), form, ())
        # XLA compiles again for each length of block, so all are given one.
        arrays = {name: _padded(values, self.capacity) for name, values in block.arrays.items()}
        shape = tuple(values.shape for values in arrays.values())
        return DeviceBlock(block, self.step.load(replace(block, arrays=arrays)), form, shape)

    def is_compiled(self, steps: DeviceBlock) -> bool:
        return (steps.form, steps.shape) in self._compiled

    def trace(self, steps: DeviceBlock) -> Callable[[], None]:
        """Trace the loop for this shape. The result compiles it, on any thread, and changes no variable."""
        self.loop(steps.form)

        def run_no_step() -> None:
            try:
                self._call(steps, replace(steps.block, count=0), Progress())
            except tf.errors.OpError as error:
                if is_out_of_memory(error) or not (steps.form.uses_xla and self.step.asks_for_xla):
                    raise
                # XLA can take a size from the values of a step's batch, and not from those of a loop's.
                self._keep_loop_of_compiled_steps(steps.form)
            self._compiled.add((steps.form, steps.shape))

        return run_no_step

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        """Run the steps, and add them and their sums to `progress`."""
        self.logs = self._call(steps, steps.block, progress)

    def _call(self, steps: DeviceBlock, block: Block, progress: Progress) -> Any:
        return self.step.call(self.loop(steps.form), steps.inputs, block, progress)

    def _keep_loop_of_compiled_steps(self, form: LoopForm) -> None:
        """Leave only the step to XLA, as `fit` does. That is slower, and takes any step."""
        self._keep_loop(form, self.traced_step(form.signature, for_xla=True), uses_xla=False)

    def _keep_loop(self, form: LoopForm, traced_step: Any, uses_xla: bool) -> None:
        step = self.step
        specs = step.batch_specs(form.rows)
        self._loops[form] = compiled_loop(traced_step, step.most_steps, uses_xla, step.tally, specs)


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded
