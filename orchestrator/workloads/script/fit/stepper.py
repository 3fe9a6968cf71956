"""Run a model's own `train_step` or `test_step` on many batches in one call."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras_fit import traces_once_for_all_shapes
from orchestrator.data.batches import Block
from orchestrator.engine.digests import graph_digest
from orchestrator.engine.fast_paths.adam import fuse_adam
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.progress import Progress
from orchestrator.engine.stepper import DeviceBlock, StepPlan, block_capacity
from orchestrator.engine.xla_tracing import differentiates_control_flow, needs_xla_trace, under_xla
from orchestrator.runtime.devices.memory import is_out_of_memory
from orchestrator.tasks.losses import keras_name
from orchestrator.tasks.model_graph import traced
from orchestrator.workloads.script.fit.sources import FitSource
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.random_ops import RandomCounters
from orchestrator.workloads.script.seeds import Seeds

Shapes = tuple[tuple[int | None, ...], ...]


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """The compiled one, and those that the model holds itself, as a GAN does."""
    return {name: value for name, value in vars(model).items() if isinstance(value, keras.Optimizer)}


def single_optimizers(optimizers: Iterable[keras.Optimizer]) -> list[keras.Optimizer]:
    """Return the optimizers that have a rate, in place of those that scale the loss or combine several."""
    unscaled = (getattr(each, "inner_optimizer", each) for each in optimizers)
    return [single for each in unscaled for single in getattr(each, "optimizers", [each])]


def learning_rates(optimizers: Iterable[keras.Optimizer]) -> list[float]:
    # A variable of a distribution strategy is no number until it is converted.
    return [float(keras.ops.convert_to_numpy(each.learning_rate)) for each in single_optimizers(optimizers)]


class ModelStepper:
    """As in `fit`, the step is traced for the first batch's exact shapes, and left open where others differ.

    Args:
        step: `model.train_step` or `model.test_step`.
        name: Tells the step from the model's other one. It chooses the step's random numbers.
        first_batch: Its arrays, flattened.
        uses_fast_paths: Whether Adam, dropout and recurrent layers may take our quicker forms.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable[[Any], Any],
        name: str,
        source: FitSource,
        first_batch: Sequence[np.ndarray],
        counters: RandomCounters,
        uses_fast_paths: bool,
    ) -> None:
        self._most_steps = block_capacity({str(place): part for place, part in enumerate(first_batch)})
        self.capacity, self.plan = self._most_steps, StepPlan()
        self.has_run = False  # in a call of `fit`, after which its plan is settled
        self.logs: Any = {}  # of the last step
        self.graph_digests: dict[str, int] = {}
        self.name = name
        self._model, self._step, self._pack = model, step, source.packer()
        self.counters, self._uses_fast_paths = counters, uses_fast_paths
        self._first_shapes: Shapes = tuple(part.shape for part in first_batch)
        self.dtypes = [
            tf.string if part.dtype.kind in "OSU" else tf.as_dtype(part.dtype) for part in first_batch
        ]
        self._steps: dict[tuple[Shapes, bool], Any] = {}
        self._loops: dict[tuple[Shapes, bool], Any] = {}
        self._compiled: set[tuple] = set()

    def take_batches(self, most: int | None) -> None:
        """Expect blocks of up to `most` batches. XLA pads each to the capacity, which would cost time."""
        self.capacity = min(self._most_steps, most or self._most_steps)

    def with_plan(self, plan: StepPlan) -> Self:
        other = copy.copy(self)
        other.plan = plan
        return other

    def traced_step(self, shapes: Shapes | None = None) -> Any:
        """For the first batch's shapes, unless others are given. Tracing builds the model."""
        return self._traced(shapes or self._first_shapes, is_compiled=False)

    def step_for_xla(self, shapes: Shapes | None = None) -> Any:
        """Return the step in a form that XLA can compile as part of a loop."""
        shapes = shapes or self._first_shapes
        return self._traced(shapes, is_compiled=needs_xla_trace(self.traced_step(shapes)))

    def _traced(self, shapes: Shapes, is_compiled: bool) -> Any:
        if (shapes, is_compiled) not in self._steps:
            name = f"{self.name}{shapes}"

            def step(*tensors: tf.Tensor) -> Any:
                with self.counters.tracing(self.name if traces_once_for_all_shapes() else name):
                    return self._step(self._pack(tensors))

            function = under_xla(step) if is_compiled else step
            with self.tracing_context():
                concrete = traced(function, *map(tf.TensorSpec, shapes, self.dtypes))
            self._steps[shapes, is_compiled] = concrete
            self.graph_digests[f"{name} under XLA" if is_compiled else name] = graph_digest(concrete)
        return self._steps[shapes, is_compiled]

    def tracing_context(self) -> contextlib.AbstractContextManager[None]:
        return self._fast_paths() if self._uses_fast_paths else contextlib.nullcontext()

    def load(self, block: Block) -> DeviceBlock:
        # Other shapes would not repay their compilation, unless the script itself asks for XLA.
        uses_xla = self.plan.xla and (self._shapes(block) == self._first_shapes or self._model.jit_compile)
        return DeviceBlock.of(block, uses_xla, self.capacity)

    def is_compiled(self, steps: DeviceBlock) -> bool:
        return (self._shapes(steps.block), steps.shape) in self._compiled

    def trace(self, steps: DeviceBlock) -> Callable[[], None]:
        loop = self._loop(steps)
        shapes = self._shapes(steps.block)

        def run_no_step() -> None:
            try:
                loop(tf.constant(0), *steps.tensors.values())
            except tf.errors.OpError as error:
                if is_out_of_memory(error) or not (steps.uses_xla and self._model.jit_compile):
                    raise
                # XLA can take a size from the values of a step's batch, and not from those of a loop's.
                self._loops[shapes, True] = self._loop_of_compiled_steps(shapes)
            self._compiled.add((shapes, steps.shape))

        return run_no_step

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        self.logs = self._loop(steps)(
            tf.convert_to_tensor(np.int32(steps.block.count)), *steps.tensors.values()
        )
        progress.step += steps.block.count

    def _shapes(self, block: Block) -> Shapes:
        parts = zip(block.arrays.values(), self._first_shapes, strict=True)
        return tuple(_relaxed(values.shape[1:], first) for values, first in parts)

    def _loop(self, steps: DeviceBlock) -> Any:
        shapes = self._shapes(steps.block)
        if (shapes, steps.uses_xla) not in self._loops:
            if not steps.uses_xla:
                loop = self._traced_loop(self.traced_step(shapes), shapes, uses_xla=False)
            elif self._suits_compiled_loop(self.traced_step(shapes)):
                loop = self._traced_loop(self.step_for_xla(shapes), shapes, uses_xla=True)
            else:
                loop = self._loop_of_compiled_steps(shapes)
            self._loops[shapes, steps.uses_xla] = loop
        return self._loops[shapes, steps.uses_xla]

    def _suits_compiled_loop(self, step: Any) -> bool:
        if not _has_fixed_logs(step):
            return False
        if tf.config.list_logical_devices("GPU"):
            return False  # XLA's own loop would copy its condition to the host at each step
        # Within a loop XLA rounds such a step otherwise than `fit` does, which only the fast paths may.
        return self._uses_fast_paths or not differentiates_control_flow(step)

    def _loop_of_compiled_steps(self, shapes: Shapes) -> Any:
        """Return a loop that leaves only the step to XLA, as `fit` does. It is slower, and takes any step."""
        return self._traced_loop(self._traced(shapes, is_compiled=True), shapes, uses_xla=False)

    def _traced_loop(self, step: Any, shapes: Shapes, uses_xla: bool) -> Any:
        specs = [
            tf.TensorSpec([None, *shape], dtype) for shape, dtype in zip(shapes, self.dtypes, strict=True)
        ]
        loop = tf.function(_repeated(step), autograph=False, jit_compile=uses_xla)
        return loop.get_concrete_function(tf.TensorSpec([], tf.int32), *specs)

    @contextlib.contextmanager
    def _fast_paths(self) -> Iterator[None]:
        """Only while a step is traced, so that the script gets its optimizer back as Keras made it."""
        optimizers = single_optimizers(optimizers_of(self._model).values())
        optimizers = [each for each in optimizers if "update_step" not in vars(each)]
        for optimizer in optimizers:
            fuse_adam(optimizer, asks_for_xla=bool(self._model.jit_compile))
        try:
            with fast_layers():
                yield
        finally:
            for optimizer in optimizers:
                vars(optimizer).pop("update_step", None)


class Steppers:
    """A compiled model's steppers. They outlast a call of `fit`, so that the next need not trace again."""

    def __init__(self, model: keras.Model, counters: RandomCounters, uses_fast_paths: bool) -> None:
        self.counters, self._model, self._uses_fast_paths = counters, model, uses_fast_paths
        self._made: dict[tuple[Any, str], ModelStepper] = {}

    @classmethod
    def of(cls, model: keras.Model, seeds: Seeds, call_number: int, uses_fast_paths: bool) -> "Steppers":
        """They are kept on Keras's own training function, and so dropped when Keras drops that."""
        model.make_train_function()
        kept = vars(model.train_function).setdefault("steppers", {})
        if uses_fast_paths not in kept:
            kept[uses_fast_paths] = cls(model, RandomCounters(seeds, lambda: call_number), uses_fast_paths)
        return kept[uses_fast_paths]

    def for_training(self, stream: Stream) -> ModelStepper:
        model = self._model
        name = keras_name(model.train_step)
        return self._stepper(model.train_function, model.train_step, name, stream, self._uses_fast_paths)

    def for_validation(self, stream: Stream) -> ModelStepper:
        model = self._model
        model.make_test_function()
        stepper = self._stepper(model.test_function, model.test_step, "test_step", stream, False)
        stepper.plan = StepPlan(xla=bool(self._model.jit_compile))
        return stepper

    def _stepper(
        self, function: Any, step: Callable[[Any], Any], name: str, stream: Stream, uses_fast_paths: bool
    ) -> ModelStepper:
        """Return the stepper that stands in for Keras's `function`. A new function traces its step anew."""
        batch = stream.peek()
        shapes = [(part.shape if stream.source.is_cheap else part.ndim, part.dtype) for part in batch]
        key = (function, repr((stream.source.structure, shapes)))
        if key not in self._made:
            self._made[key] = ModelStepper(
                self._model, step, name, stream.source, batch, self.counters, uses_fast_paths
            )
        return self._made[key]


def _relaxed(shape: Sequence[int], first: Sequence[int | None]) -> tuple[int | None, ...]:
    """Return the shape with None for each size that is not the first batch's."""
    if len(shape) != len(first):
        return (None,) * len(shape)
    return tuple(size if size == other else None for size, other in zip(shape, first, strict=True))


def _tensors_in(logs: Any) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(logs, expand_composites=True) if each is not None]


def _has_fixed_logs(step: Any) -> bool:
    """Whether the shapes of the step's results are known. A loop under XLA can carry no others."""
    return all(each.shape.is_fully_defined() for each in _tensors_in(step.structured_outputs))


def _with_tensors(logs: Any, tensors: Iterable[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    parts = tf.nest.flatten(logs, expand_composites=True)
    flat = [None if part is None else next(remaining) for part in parts]
    return tf.nest.pack_sequence_as(logs, flat, expand_composites=True)


def _repeated(step: Any) -> Callable:
    """`loop(count, *block)` gives the logs of the last step."""
    logs = step.structured_outputs
    outputs = _tensors_in(logs)

    def loop(count: tf.Tensor, *block: tf.Tensor) -> Any:
        def advance(index: tf.Tensor, _: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            return index + 1, _tensors_in(step(*(values[index] for values in block)))

        zeros = [
            tf.zeros([size or 0 for size in each.shape] if each.shape.rank else [], each.dtype)
            for each in outputs
        ]
        _, last = tf.while_loop(
            lambda index, _: index < count,
            advance,
            (0, zeros),
            shape_invariants=(tf.TensorShape([]), [each.shape for each in outputs]),
            parallel_iterations=1,
        )
        return _with_tensors(logs, last)

    return loop
