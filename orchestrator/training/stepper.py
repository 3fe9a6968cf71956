"""Run many optimizer steps in one call, with no Python between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task
from orchestrator.tasks.gradients import seed_for_slice, slice_of
from orchestrator.tasks.sums import Tensors, split_measures
from orchestrator.tasks.tracing import traced
from orchestrator.training.compiled_loop import compiled_loop
from orchestrator.training.evaluation import as_tensors
from orchestrator.training.optimizers import rate_variable
from orchestrator.training.shortcuts import cpu_shortcuts

Sums = dict[str, list[float]]


@dataclass(frozen=True)
class Load:
    """A block as the compiled loop takes it."""

    block: Block
    tensors: Tensors
    uses_xla: bool
    shape: tuple  # one not seen before has to be compiled; without XLA, all shapes are one


class Stepper:
    """The number of steps in a call never changes the resulting bits. `uses_xla` and `micro_batches` do."""

    def __init__(
        self,
        task: Task,
        strategy: Any,
        signature: dict[str, tf.TensorSpec],
        seed: int,
        batch_size: int,
        capacity: int,
    ) -> None:
        self.uses_xla = False
        self.micro_batches = 1
        self.capacity = capacity
        self.replicas: int = strategy.num_replicas_in_sync
        self.task, self._strategy, self._signature = task, strategy, signature
        self._seed = np.uint32(seed).astype(np.int32)
        self._batch_size = batch_size
        self._rates = [rate for rate in map(rate_variable, task.optimizers.values()) if rate is not None]
        # Read before a checkpoint overwrites them with rates that the schedule has scaled.
        self.base_rates = np.array([float(rate.numpy()) for rate in self._rates])
        self._steps: dict[tuple, Any] = {}
        self._loops: dict[tuple, Any] = {}
        self._compiled: set[tuple] = set()
        self._names: list[str] = []

    @property
    def step(self) -> Any:
        """One step on a full batch, as a concrete function."""
        return self._traced_step(self._division(self._batch_size))

    def trace_anew(self) -> Any:
        """`step`, with the values that the task's Python objects hold now. Only before a load has run."""
        self._steps.clear()
        return self.step

    def load(self, block: Block) -> Load:
        """May run on the input thread."""
        # The short batch comes once an epoch, and would not repay a compilation of its own.
        uses_xla = self.uses_xla and block.rows >= self._batch_size
        arrays = {
            name: _padded(values, self.capacity) if uses_xla else values
            for name, values in block.arrays.items()
        }
        for name, spec in self._signature.items():
            found = arrays.get(name)
            if (
                found is None
                or found.dtype != spec.dtype.as_numpy_dtype
                or not spec.shape.is_compatible_with(found.shape[1:])
            ):
                raise UserError(
                    f"At step {block.step}, {name} is no longer {spec.dtype.name} {spec.shape}.\n"
                    "data.batch_transform must give the same keys, types and row shapes at every step."
                )
        shape = tuple(values.shape for values in arrays.values()) if uses_xla else ()
        return Load(block, as_tensors(arrays), uses_xla, shape)

    def is_compiled(self, load: Load) -> bool:
        return (self._division(load.block.rows), load.shape) in self._compiled

    def compile(self, load: Load) -> None:
        """Run no step, which builds the loop and changes no variable."""
        self._call(load, 0, np.zeros(0), {})
        self._compiled.add((self._division(load.block.rows), load.shape))

    def run(self, load: Load, rate_factors: np.ndarray, sums: Sums) -> tuple[int, Sums]:
        """Returns how many steps ran, and the sums with theirs added. A loss that is not finite ends it."""
        return self._call(load, load.block.count, rate_factors, sums)

    def trace(self, load: Load) -> Any:
        key = self._division(load.block.rows), load.uses_xla
        if key not in self._loops:
            self._loops[key] = compiled_loop(self._traced_step(key[0]), self.capacity, load.uses_xla)
        return self._loops[key]

    def _call(self, load: Load, count: int, rate_factors: np.ndarray, sums: Sums) -> tuple[int, Sums]:
        loop = self.trace(load)
        rates = np.zeros((self.capacity, len(self._rates)), np.float32)
        rates[:count] = np.outer(rate_factors, self.base_rates)
        before = np.array([sums.get(name, (0, 0)) for name in self._names], np.float32)
        counters = np.array([self._seed, load.block.step, count], np.int32)
        done, after = loop(load.tensors, *map(tf.convert_to_tensor, (counters, rates, before)))
        return int(done.numpy()), dict(zip(self._names, after.numpy().tolist(), strict=True))

    def _division(self, rows: int) -> tuple[bool, int]:
        """Whether the replicas share out a batch, and in how many micro-batches. No part may be empty."""
        is_shared = rows >= self.replicas
        return is_shared, min(self.micro_batches, rows // self.replicas if is_shared else rows)

    def _traced_step(self, division: tuple[bool, int]) -> Any:
        is_shared, micro_batches = division

        def on_replica(batch: Tensors, seed: tf.Tensor) -> tf.Tensor:
            sums, _ = split_measures(self.task.train_step(batch, seed), batch)
            self._names = ["loss", *sorted(sums.keys() - {"loss"})]
            return tf.stack([tf.stack(sums[name]) for name in self._names])

        def step(batch: Tensors, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
            for index, rate in enumerate(self._rates):
                rate.assign(rates[index])
            if self.replicas == 1:
                return on_replica(batch, seed)

            def part(context: Any) -> tuple[Tensors, tf.Tensor]:
                index = context.replica_id_in_sync_group
                if not is_shared:
                    return batch, seed
                return slice_of(batch, index, self.replicas), seed_for_slice(seed, index)

            parts = self._strategy.experimental_distribute_values_from_function(part)
            results = self._strategy.run(on_replica, parts)
            return self._strategy.reduce("SUM" if is_shared else "MEAN", results, axis=None)

        if division not in self._steps:
            self.task.micro_batches = micro_batches
            specs = tf.TensorSpec([2], tf.int32), tf.TensorSpec([len(self._rates)], tf.float32)
            with cpu_shortcuts():
                self._steps[division] = traced(step, self._signature, *specs)
        return self._steps[division]


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    if len(values) == length:
        return values
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded
