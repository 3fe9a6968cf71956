"""A Keras model's `train_step` or `test_step`, run as `fit` runs it."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import all_nodes
from orchestrator.compat import keras_fit
from orchestrator.compat.keras import layers_of, replace_optimizer_methods
from orchestrator.data.batches import Block
from orchestrator.engine.compiled_loop import LastLogs, tensors_in, with_tensors
from orchestrator.engine.digests import graph_digest
from orchestrator.engine.fast_paths.adam import fuse_adam
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import TrainingState
from orchestrator.engine.steps.base import Step, StepParts, block_capacity, rough_step_seconds, tensor_type
from orchestrator.engine.xla_tracing import NOT_ACROSS_REPLICAS, differentiates_control_flow, under_xla
from orchestrator.tasks.gradients import Gradients
from orchestrator.tasks.losses import keras_name
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Sum, Tensors, row_count

Shapes = tuple[tuple[int | None, ...], ...]

# A rehearsal would repeat what these do, or XLA would leave it out.
_SIDE_EFFECTS = ("PyFunc", "Print", "Summary", "Assert", "CheckNumerics")


@dataclass(frozen=True)
class BatchLayout:
    """What a step is told of its data. A batch comes as a flat list of arrays.

    Attributes:
        structure: The nest that the model's method takes, with a spec for each part.
        shapes: Those that the step is first traced for. Another batch leaves open each size that differs.
        known_size: The rows of a batch, where TensorFlow would divide by that among replicas.
    """

    structure: Any
    first_batch: Sequence[np.ndarray]
    shapes: Shapes
    known_size: int | None = None


class KerasStep(Step):
    """Calls one of the model's two methods, under the strategy that the model was made in.

    Args:
        trains: Whether that is `train_step`, and not `test_step`.
        counters: Its `tracing(name)` gives the step's random operations their state.
        uses_fast_paths: Whether Adam, dropout and recurrent layers may take our quicker forms.

    Attributes:
        graph_digests: Of each trace so far, by a name that is the same in every process.
    """

    tally = LastLogs

    def __init__(
        self, model: keras.Model, trains: bool, layout: BatchLayout, counters: Any, uses_fast_paths: bool
    ) -> None:
        self.counters = counters
        self.graph_digests: dict[str, int] = {}
        self.most_steps = block_capacity(named_by_place(layout.first_batch))
        self._model = model
        self._trains = trains
        self._layout = layout
        self._uses_fast_paths = uses_fast_paths
        self._method = model.test_step
        self._name = "test_step"  # it chooses the step's random numbers
        if trains:
            self._method = model.train_step
            self._name = keras_name(model.train_step)
        self._strategy = keras_fit.strategy_of(model)
        if self._strategy:
            self.is_divided = True
            self.xla_obstacle = NOT_ACROSS_REPLICAS

    @property
    def asks_for_xla(self) -> bool:  # type: ignore[override]
        return bool(self._model.jit_compile)

    def with_method(self, method: Callable[[Any], Any]) -> Self:
        """Return a step that calls `method` instead, with the same batches and random numbers."""
        other = copy.copy(self)
        other._method = method
        other.graph_digests = {}
        return other

    def signature(self, block: Block | None, micro_batches: int = 1) -> Shapes:
        if block is None:
            return self._layout.shapes
        parts = zip(block.arrays.values(), self._layout.shapes, strict=True)
        return tuple(_relaxed(values.shape[1:], first) for values, first in parts)

    def trace(self, signature: Shapes, for_xla: bool) -> Any:
        name = f"{self._name}{signature}"
        counted_as = self._name if keras_fit.traces_once_for_all_shapes() else name

        def step(batch: list[tf.Tensor]) -> Any:
            with self.counters.tracing(counted_as):
                data = with_tensors(self._layout.structure, batch)
                if self._strategy:
                    return self._on_all_replicas(data)
                return self._method(data)

        function: Callable = step
        if for_xla:
            function = under_xla(step)
            name += " under XLA"
        types = map(tensor_type, self._layout.first_batch)
        with self._fast_paths():
            concrete = traced(function, list(map(tf.TensorSpec, signature, types)))
        self.graph_digests[name] = graph_digest(concrete)
        return concrete

    def variables(self, traced_step: Any) -> TrainingState:
        state = TrainingState({"model": self._model}, optimizers_of(self._model), traced_step)
        if self._strategy:
            state.keep_copies_apart(traced_step)
        return state

    def gradients(self) -> StepParts:
        model = self._model
        specs = [
            tf.TensorSpec([None, *part.shape[1:]], tensor_type(part)) for part in self._layout.first_batch
        ]

        def differentiate(batch: Tensors, _seed: object, _parts: int) -> tuple[dict[str, Sum], Gradients]:
            data = with_tensors(self._layout.structure, [batch[name] for name in sorted(batch)])
            with self.counters.tracing(f"shard{self._trains}"), update_withheld(model) as gradients:
                self._method(data)
            # Keras's metrics have the real loss. This one is finite, because `fit` goes on after a NaN.
            sums = {"loss": Sum(tf.constant(0.0), tf.cast(row_count(batch), tf.float32))}
            present = [(values, variable) for values, variable in gradients if values is not None]
            return sums, [(tf.convert_to_tensor(values), variable) for values, variable in present]

        optimizer = model.optimizer if self._trains else None
        signature = named_by_place(specs)
        return StepParts(
            differentiate, optimizer, signature, traced, self._fast_paths, model.get_metrics_result
        )

    def load(self, block: Block) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(values) for values in block.arrays.values()]

    def call(self, loop: Callable, inputs: Any, block: Block, progress: Progress) -> Any:
        logs = loop(inputs, tf.convert_to_tensor(np.int32(block.count)))
        progress.step += block.count
        return logs

    def seconds_for_xla(self, traced_step: Any) -> float:
        batch = self._layout.first_batch
        layers = list(layers_of(self._model))
        recurrent = []
        # Keras keeps XLA from these for the sake of cuDNN, which a CPU does not use.
        if not tf.config.list_logical_devices("GPU"):
            recurrent = [layer for layer in layers if type(layer) in (keras.layers.LSTM, keras.layers.GRU)]
        operations = {node.op for node in all_nodes(traced_step.graph.as_graph_def())}
        if (
            not all(layer.supports_jit or layer in recurrent for layer in layers)
            or tf.string in map(tensor_type, batch)
            or any(effect in operation for operation in operations for effect in _SIDE_EFFECTS)
        ):
            return 0
        weights = sum(math.prod(weight.shape) for weight in self._model.weights)
        rows = math.prod(batch[0].shape[: 2 if recurrent else 1])  # each position is a product of its own
        return rough_step_seconds(weights, rows)

    def repays_xla(self, block: Block) -> bool:
        return self.asks_for_xla or self.signature(block) == self._layout.shapes

    def suits_compiled_loop(self, traced_step: Any) -> bool:
        if not all(each.shape.is_fully_defined() for each in tensors_in(traced_step.structured_outputs)):
            return False  # a loop under XLA can carry only results of known shapes
        if tf.config.list_logical_devices("GPU"):
            return False  # XLA's own loop would copy its condition to the host at each step
        # Within a loop XLA rounds such a step otherwise than `fit` does, which only the fast paths may.
        return self._uses_fast_paths or not differentiates_control_flow(traced_step)

    def _on_all_replicas(self, data: Any) -> Any:
        """Divide the batch as a distributed dataset does, and average the replicas' logs as `fit` does."""
        strategy = self._strategy
        edges = _replica_edges(data, self._layout.known_size, strategy.num_replicas_in_sync)
        parts = [_rows_of(data, start, end) for start, end in itertools.pairwise(edges)]

        def on_replica() -> Any:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            return self._method(parts[tf.get_static_value(index)])

        def mean(value: Any) -> Any:
            if isinstance(value, tf.distribute.DistributedValues):
                return tf.reduce_mean(strategy.experimental_local_results(value), axis=0)
            return value

        return keras.tree.map_structure(mean, strategy.run(on_replica))

    @contextlib.contextmanager
    def _fast_paths(self) -> Iterator[None]:
        """Use them only while a step is traced, so that the script keeps its optimizer as Keras made it."""
        with contextlib.ExitStack() as stack:
            if self._uses_fast_paths:
                stack.enter_context(fast_layers())
                for optimizer in single_optimizers(optimizers_of(self._model).values()):
                    if "update_step" not in vars(optimizer) and not self._strategy:
                        fuse_adam(optimizer, asks_for_xla=self.asks_for_xla)
                        stack.callback(vars(optimizer).pop, "update_step", None)
            yield


def named_by_place(parts: Iterable[Any]) -> dict[str, Any]:
    """Return the parts of a flat batch under names that sort in their order."""
    return {f"{place:04}": part for place, part in enumerate(parts)}


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """Return the compiled optimizer, and those that the model holds itself, as a GAN does."""
    return {name: value for name, value in vars(model).items() if isinstance(value, keras.Optimizer)}


def single_optimizers(optimizers: Iterable[keras.Optimizer]) -> list[keras.Optimizer]:
    """Return the optimizers that have a rate, in place of those that scale the loss or combine several."""
    unscaled = (getattr(each, "inner_optimizer", each) for each in optimizers)
    return [single for each in unscaled for single in getattr(each, "optimizers", [each])]


def learning_rates(optimizers: Iterable[keras.Optimizer]) -> list[float]:
    # A variable of a distribution strategy is no number until it is converted.
    return [float(keras.ops.convert_to_numpy(each.learning_rate)) for each in single_optimizers(optimizers)]


@contextlib.contextmanager
def update_withheld(model: keras.Model) -> Iterator[Gradients]:
    """Collect the gradients that Keras's own `train_step` gives its optimizer, and apply none."""
    gradients: Gradients = []
    with replace_optimizer_methods(model.optimizer, apply_gradients=gradients.extend):
        yield gradients


def _relaxed(shape: Sequence[int], first: Sequence[int | None]) -> tuple[int | None, ...]:
    """Return the shape with None for each size that is not the first batch's."""
    if len(shape) != len(first):
        return (None,) * len(shape)
    return tuple(size if size == other else None for size, other in zip(shape, first, strict=True))


def _replica_edges(data: Any, known_size: int | None, replicas: int) -> list[Any]:
    """Return each replica's first row, and the end of the last one's. They may lie past a short batch."""
    places = range(replicas + 1)
    if known_size:
        size, larger = divmod(known_size, replicas)
        return [place * size + min(place, larger) for place in places]
    first = next(part for part in tf.nest.flatten(data) if part is not None)
    size = (keras.ops.shape(first)[0] + replicas - 1) // replicas
    return [place * size for place in places]


def _rows_of(data: Any, start: Any, end: Any) -> Any:
    return tf.nest.map_structure(lambda part: None if part is None else part[start:end], data)
