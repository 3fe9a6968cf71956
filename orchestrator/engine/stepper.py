"""Run many optimizer steps in one call, with no Python between them."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.data.fields import Batch
from orchestrator.engine.compiled_loop import compiled_loop
from orchestrator.engine.evaluation import as_tensors
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.fast_paths.placement import without_round_trips
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.engine.xla_tracing import needs_xla_trace, under_xla
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task
from orchestrator.tasks.gradients import seed_for_slice, slice_of
from orchestrator.tasks.sums import Sum, Tensors, split_measures

_MOST_STEPS, _MOST_BYTES = 1000, 8 << 20


@dataclass(frozen=True)
class StepPlan:
    """How steps are computed. Both choices change the bits, as the number of steps in a call never does."""

    xla: bool = False
    micro_batches: int = 1


@dataclass(frozen=True)
class DeviceBlock:
    """A block as the compiled loop takes it."""

    block: Block
    tensors: Tensors
    uses_xla: bool
    shape: tuple  # one not seen before has to be compiled; without XLA, all shapes are one

    @classmethod
    def of(cls, block: Block, uses_xla: bool, capacity: int) -> Self:
        """XLA compiles again for each length of block, so under it all are padded to `capacity` steps."""
        arrays = {
            name: _padded(values, capacity) if uses_xla else values for name, values in block.arrays.items()
        }
        shape = tuple(values.shape for values in arrays.values()) if uses_xla else ()
        return cls(block, as_tensors(arrays), uses_xla, shape)


class Stepper(Protocol):
    """What the loop and the tuner need of a training step."""

    capacity: int  # the most steps in one call
    plan: StepPlan

    def with_plan(self, plan: StepPlan) -> Self:
        """A stepper over the same variables and traces."""

    def load(self, block: Block) -> DeviceBlock:
        """Check and convert a block. This runs on the input thread."""

    def is_compiled(self, steps: DeviceBlock) -> bool: ...

    def trace(self, steps: DeviceBlock) -> Callable[[], None]:
        """Trace the loop for this shape. The result compiles it, on any thread, and changes no variable."""

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        """Run the steps, and add them and their losses to `progress`."""


def block_capacity(batch: Batch, *intervals: int) -> int:
    """The most steps in a call, for batches like this one and a return to Python at each interval."""
    by_size = _MOST_BYTES // max(1, sum(values.nbytes for values in batch.values()))
    return max(1, min(_MOST_STEPS, by_size, *intervals))


def require_signature(arrays: Batch, signature: Mapping[str, tf.TensorSpec], step: int) -> None:
    """Raises `UserError` unless the stacked batches from `step` on suit the traced step."""
    for name, spec in signature.items():
        found = arrays.get(name)
        dtype = found is not None and (tf.string if found.dtype.kind in "OSU" else found.dtype)
        if found is None or not spec.is_compatible_with(tf.TensorSpec(found.shape[1:], dtype)):
            raise UserError(
                f"At step {step}, {name} is no longer {spec.dtype.name} {spec.shape}.\n"
                "data.batch_transform must give the same keys, types and row shapes at every step."
            )


class LoopStepper:
    """A stepper that calls a `compiled_loop`, with each step's learning rates and the open window's sums."""

    def __init__(self, rates: LearningRates, capacity: int, seed: int) -> None:
        self.capacity, self.plan = capacity, StepPlan()
        self._rates, self._seed = rates, np.uint32(seed).astype(np.int32)
        self._compiled: set[tuple] = set()
        self._sum_names: list[str] = []

    def with_plan(self, plan: StepPlan) -> Self:
        other = copy.copy(self)
        other.plan = plan
        return other

    def is_compiled(self, steps: DeviceBlock) -> bool:
        return (self._division(steps.block.rows), steps.shape) in self._compiled

    def trace(self, steps: DeviceBlock) -> Callable[[], None]:
        self._loop(steps)

        def run_no_step() -> None:
            self._call(steps, 0, Progress())
            self._compiled.add((self._division(steps.block.rows), steps.shape))

        return run_no_step

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        done, progress.sums = self._call(steps, steps.block.count, progress)
        progress.step += done
        if not math.isfinite(progress.sums["loss"][0]):
            raise Diverged(progress.step, "loss")

    def _call(self, steps: DeviceBlock, count: int, progress: Progress) -> tuple[int, dict[str, list[float]]]:
        loop = self._loop(steps)
        rates = np.zeros((self.capacity, len(self._rates.variables)), np.float32)
        rates[:count] = self._rates.at(progress, steps.block.step, count)
        before = np.array([progress.sums.get(name, (0, 0)) for name in self._sum_names], np.float32)
        done, after = loop(np.array([self._seed, steps.block.step, count], np.int32), rates, before)
        return int(done.numpy()), dict(zip(self._sum_names, after.numpy().tolist(), strict=True))

    def _division(self, rows: int) -> Hashable:
        """Equal for batch sizes that one traced step serves."""
        raise NotImplementedError

    def _loop(self, steps: DeviceBlock) -> Callable:
        """The traced loop over this block, as a function of its other arguments."""
        raise NotImplementedError


class TaskStepper(LoopStepper):
    """Steps a `Task`, on one device or on the replicas of the strategy that it was built under.

    Args:
        signature: The types and shapes of a batch, with None for its number of rows.
        batch_size: The rows of a full batch.
        capacity: From `block_capacity`.
    """

    def __init__(
        self,
        task: Task,
        signature: Mapping[str, tf.TensorSpec],
        rates: LearningRates,
        batch_size: int,
        capacity: int,
        seed: int = 0,
        strategy: Any = None,
        fast_paths: bool = True,
    ) -> None:
        super().__init__(rates, capacity, seed)
        self.signature = dict(signature)
        self.shares: list[str] = []  # the step's results that are one replica's share of a mean
        self._task, self._batch_size = task, batch_size
        self._strategy = strategy or tf.distribute.get_strategy()
        self._fast_paths = fast_layers if fast_paths else contextlib.nullcontext
        self._spares_copies = fast_paths and bool(tf.config.list_logical_devices("GPU"))
        self._placement = without_round_trips if self._spares_copies else contextlib.nullcontext
        self._replicas: int = self._strategy.num_replicas_in_sync
        self._steps: dict[tuple, Any] = {}
        self._loops: dict[tuple, Any] = {}

    def trace_step(self) -> Any:
        """One step on a full batch, traced anew from the values that the task's Python objects hold now."""
        self._steps.clear()
        with self._strategy.scope():
            return self._traced_step(self._division(self._batch_size))

    def load(self, block: Block) -> DeviceBlock:
        require_signature(block.arrays, self.signature, block.step)
        # The short batch comes once an epoch, and would not repay a compilation of its own.
        return DeviceBlock.of(block, self.plan.xla and block.rows >= self._batch_size, self.capacity)

    def _loop(self, steps: DeviceBlock) -> Callable:
        division = self._division(steps.block.rows)
        # A GPU would otherwise be sent the number of rows at each step, for every mean that is taken.
        is_full = all(values.shape[1] == self._batch_size for values in steps.block.arrays.values())
        rows = self._batch_size if self._spares_copies and is_full else None
        key = division, steps.uses_xla, rows
        if key not in self._loops:
            gpu_batch = _with_rows(self.signature, rows) if self._spares_copies else None
            step = self._traced_step(division)
            if steps.uses_xla and needs_xla_trace(step):
                step = self._traced_step(division, for_xla=True)
            self._loops[key] = compiled_loop(step, self.capacity, steps.uses_xla, gpu_batch)
        return lambda *arguments: self._loops[key](steps.tensors, *map(tf.convert_to_tensor, arguments))

    def _step_signature(self, micro_batches: int) -> dict[str, tf.TensorSpec]:
        """Return `signature`, with classes and categories as int64 where that keeps their block on a GPU.

        They stay on the host if the batch is sliced or has text, as int32 arithmetic is done there.
        """
        signature = dict(self.signature)
        if not self._spares_copies or self._replicas > 1 or micro_batches > 1:
            return signature
        if any(None in spec.shape.as_list()[1:] for spec in signature.values()):
            return signature
        for name, field in self._task.fields.items():
            spec = signature.get(name)
            if field.kind in ("class", "categories") and spec is not None and spec.dtype == tf.int32:
                signature[name] = tf.TensorSpec(spec.shape, tf.int64)
        return signature

    def _division(self, rows: int) -> tuple[bool, int]:
        """Whether the replicas share out a batch, and in how many micro-batches. No part may be empty."""
        is_shared = rows >= self._replicas
        return is_shared, min(self.plan.micro_batches, rows // self._replicas if is_shared else rows)

    def _traced_step(self, division: tuple[bool, int], for_xla: bool = False) -> Any:
        is_shared, micro_batches = division

        def on_replica(batch: Tensors, seed: tf.Tensor) -> tf.Tensor:
            with self._placement():
                sums, _ = split_measures(self._task.train_step(batch, seed), batch)
            for name in self.shares:
                sums[name] = Sum(sums[name].total * self._replicas, sums[name].weight)
            self._sum_names[:] = ["loss", *sorted(sums.keys() - {"loss"})]
            return tf.stack([tf.stack(sums[name]) for name in self._sum_names])

        def step(batch: Tensors, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
            batch = {name: tf.cast(values, self.signature[name].dtype) for name, values in batch.items()}
            for index, rate in enumerate(self._rates.variables):
                rate.assign(rates[index])
            if self._replicas == 1:
                return on_replica(batch, seed)

            def part(context: Any) -> tuple[Tensors, tf.Tensor]:
                index = context.replica_id_in_sync_group
                if not is_shared:
                    return batch, seed
                return slice_of(batch, index, self._replicas), seed_for_slice(seed, index)

            parts = self._strategy.experimental_distribute_values_from_function(part)
            with tf.variable_creator_scope(_created_eagerly):
                results = self._strategy.run(on_replica, parts)
            return self._strategy.reduce("SUM" if is_shared else "MEAN", results, axis=None)

        if (division, for_xla) not in self._steps:
            self._task.micro_batches = micro_batches
            specs = tf.TensorSpec([2], tf.int32), tf.TensorSpec([len(self._rates.variables)], tf.float32)
            with self._fast_paths():
                function = under_xla(step) if for_xla else step
                signature = self._step_signature(micro_batches)
                self._steps[division, for_xla] = traced_from_seed(function, signature, *specs)
        return self._steps[division, for_xla]


def _with_rows(signature: Mapping[str, tf.TensorSpec], rows: int | None) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) for name, spec in signature.items()}


def _created_eagerly(create: Callable, **arguments: Any) -> Any:
    """Create a variable outside the trace, since TensorFlow cannot mirror a traced initializer."""
    if not callable(arguments.get("initial_value")):
        return create(**arguments)
    with tf.init_scope():
        return create(**arguments)


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded
