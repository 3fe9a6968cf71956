"""The step of a `Task`, on one device or on the replicas of the strategy that it was built under."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.data.batches import Block
from orchestrator.engine.compiled_loop import SumsOnGpu
from orchestrator.engine.evaluation import as_tensors
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.fast_paths.placement import without_round_trips
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.state import TrainingState
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.engine.steps.base import (
    StepParts,
    SummedStep,
    require_signature,
    rough_step_seconds,
    stacked_sums,
)
from orchestrator.engine.xla_tracing import NOT_ACROSS_REPLICAS, under_xla
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task, count_weights
from orchestrator.tasks.gradients import mean_gradients, seed_for_slice, slice_of
from orchestrator.tasks.model_methods import is_dividable
from orchestrator.tasks.sums import Sum, Tensors, split_measures

# Whether the replicas share out a batch, and in how many micro-batches.
Division = tuple[bool, int]


class TaskStep(SummedStep):
    """Calls `task.train_step`.

    Args:
        specs: The types and shapes of a batch, with None for its number of rows.
        batch_size: The rows of a full batch.
        most_steps: From `block_capacity`.

    Attributes:
        shares: The step's results that are one replica's share of a mean.
    """

    def __init__(
        self,
        task: Task,
        specs: Mapping[str, tf.TensorSpec],
        rates: LearningRates,
        batch_size: int,
        most_steps: int,
        seed: int = 0,
        strategy: Any = None,
        fast_paths: bool = True,
    ) -> None:
        super().__init__(rates, most_steps, seed)
        self.specs = dict(specs)
        self.shares: list[str] = []
        self._task = task
        self._batch_size = batch_size
        self._strategy = strategy or tf.distribute.get_strategy()
        self._replicas: int = self._strategy.num_replicas_in_sync
        self._fast_paths: Callable = fast_layers if fast_paths else contextlib.nullcontext
        self._spares_copies = fast_paths and bool(tf.config.list_logical_devices("GPU"))
        self._placement: Callable = contextlib.nullcontext
        if self._spares_copies:
            self._placement = without_round_trips
            self.tally = SumsOnGpu
        if is_dividable(task):
            self.most_micro_batches = batch_size // self._replicas
        if not task.suits_xla:
            self.xla_obstacle = "the task's shapes depend on its data, so every step would compile"
        elif self._replicas > 1:
            self.xla_obstacle = NOT_ACROSS_REPLICAS

    def signature(self, block: Block | None, micro_batches: int) -> Division:
        rows = block.rows if block else self._batch_size
        # No part of a batch may be empty.
        if rows < self._replicas:
            return False, min(micro_batches, rows)
        return True, min(micro_batches, rows // self._replicas)

    def trace(self, signature: Division, for_xla: bool) -> Any:
        is_shared, micro_batches = signature

        def step(batch: Tensors, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
            batch = {name: tf.cast(values, self.specs[name].dtype) for name, values in batch.items()}
            self._rates.assign(rates)
            if self._replicas == 1:
                return self._on_replica(batch, seed)
            return self._on_all_replicas(batch, seed, is_shared)

        self._task.micro_batches = micro_batches
        specs = self._widened_specs(micro_batches)
        with self._strategy.scope(), self._fast_paths():
            function = under_xla(step) if for_xla else step
            rates = tf.TensorSpec([len(self._rates.variables)])
            return traced_from_seed(function, specs, tf.TensorSpec([2], tf.int32), rates)

    def variables(self, traced_step: Any) -> TrainingState:
        return TrainingState.of_task(self._task, traced_step)

    def gradients(self) -> StepParts:
        task = self._task
        if not is_dividable(task):
            owner = task.model if "train_step" in vars(task) else task
            raise UserError(
                f"{type(owner).__name__} has a training step of its own, which cannot be divided among "
                "workers or shards.\nWrite the loss as a Task's measure, or leave out device.workers and "
                "trainer.shards."
            )
        (optimizer,) = task.optimizers.values()

        def differentiate(batch: Tensors, seed: tf.Tensor, micro_batches: int) -> Any:
            return mean_gradients(task.measure, task.models.values(), optimizer, batch, seed, micro_batches)

        return StepParts(differentiate, optimizer, self.specs, traced_from_seed, self._fast_paths)

    def load(self, block: Block) -> Tensors:
        require_signature(block.arrays, self.specs, block.step)
        return as_tensors(block.arrays)

    def known_rows(self, block: Block) -> int | None:
        # A GPU would otherwise be sent the number of rows at each step, for every mean that is taken.
        lengths = (values.shape[1] for values in block.arrays.values())
        if self._spares_copies and all(length == self._batch_size for length in lengths):
            return self._batch_size
        return None

    def batch_specs(self, rows: int | None) -> Any:
        if not self._spares_copies:
            return None
        return {name: tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) for name, spec in self.specs.items()}

    def seconds_for_xla(self, traced_step: Any) -> float:
        return rough_step_seconds(count_weights(self._task), self._batch_size)

    def repays_xla(self, block: Block) -> bool:
        return block.rows >= self._batch_size  # the short batch comes only once an epoch

    def _on_replica(self, batch: Tensors, seed: tf.Tensor) -> tf.Tensor:
        with self._placement():
            sums, _ = split_measures(self._task.train_step(batch, seed), batch)
        for name in self.shares:
            sums[name] = Sum(sums[name].total * self._replicas, sums[name].weight)
        return stacked_sums(sums, self._sum_names)

    def _on_all_replicas(self, batch: Tensors, seed: tf.Tensor, is_shared: bool) -> tf.Tensor:
        def part(context: Any) -> tuple[Tensors, tf.Tensor]:
            if not is_shared:
                return batch, seed
            index = context.replica_id_in_sync_group
            return slice_of(batch, index, self._replicas), seed_for_slice(seed, index)

        parts = self._strategy.experimental_distribute_values_from_function(part)
        with tf.variable_creator_scope(_created_eagerly):
            results = self._strategy.run(self._on_replica, parts)
        return self._strategy.reduce("SUM" if is_shared else "MEAN", results, axis=None)

    def _widened_specs(self, micro_batches: int) -> dict[str, tf.TensorSpec]:
        """Return `specs`, with classes and categories as int64 where that keeps their block on a GPU.

        They stay on the host if the batch is sliced or has text, as int32 arithmetic is done there.
        """
        specs = dict(self.specs)
        is_sliced = self._replicas > 1 or micro_batches > 1
        has_text = any(None in spec.shape.as_list()[1:] for spec in specs.values())
        if not self._spares_copies or is_sliced or has_text:
            return specs
        for name, field in self._task.fields.items():
            spec = specs.get(name)
            if field.kind in ("class", "categories") and spec is not None and spec.dtype == tf.int32:
                specs[name] = tf.TensorSpec(spec.shape, tf.int64)
        return specs


def _created_eagerly(create: Callable, **arguments: Any) -> Any:
    """Create a variable outside the trace, since TensorFlow cannot mirror a traced initializer."""
    if not callable(arguments.get("initial_value")):
        return create(**arguments)
    with tf.init_scope():
        return create(**arguments)
