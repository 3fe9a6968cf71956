"""A traced step inside a `tf.while_loop`, and the tallies that say what the loop keeps of its steps."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.tensorflow import call_with_captures

# Trials that differ only in their seed or rates have the same graph, and compiling it can take a third of a
# short trial. A remembered loop keeps the variables of its first run alive, so only small ones are kept.
_MOST_REMEMBERED = 4
_MOST_REMEMBERED_BYTES = 32 << 20
_remembered: OrderedDict[str, tuple[Any, list[int]]] = OrderedDict()


class Tally:
    """Says what a loop gives a step beside its batch, and what it keeps of the results. It is traced.

    Attributes:
        compiles_loop: Whether XLA compiles the whole loop.
        shape_invariants: Those of `tf.while_loop`, where the kept tensors change their shapes.
    """

    is_shareable = False  # whether the step's graph alone decides what the loop returns
    shape_invariants: Any = None
    _count: tf.Tensor

    def __init__(self, step: Any, capacity: int, uses_xla: bool) -> None:
        self.compiles_loop = uses_xla
        self._step = step
        self._capacity = capacity

    def specs(self) -> list[tf.TensorSpec]:
        """Return the types of the loop's arguments that follow the block."""
        raise NotImplementedError

    def begin(self, *arguments: tf.Tensor) -> Any:
        """Take those arguments, set `_count`, and return what is kept before the first step."""
        raise NotImplementedError

    def goes_on(self, index: tf.Tensor, kept: Any) -> tf.Tensor:
        return index < self._count

    def advance(self, batch: Any, index: tf.Tensor, kept: Any) -> Any:
        """Run one step, and return what is kept after it."""
        raise NotImplementedError

    def results(self, index: tf.Tensor, kept: Any) -> Any:
        raise NotImplementedError


class Sums(Tally):
    """`loop(block, [seed, first step, count], rates, sums)` gives the steps done and the new sums.

    `step(batch, seed, rates)` gives a row of `[total, weight]` for each sum, the loss first. The loop ends
    early at a loss that is not finite.
    """

    is_shareable = True

    def specs(self) -> list[tf.TensorSpec]:
        (_, _, rates), _ = self._step.structured_input_signature
        return [
            tf.TensorSpec([3], tf.int32),
            tf.TensorSpec([self._capacity, *rates.shape]),
            tf.TensorSpec(self._step.structured_outputs.shape),
        ]

    def begin(self, *arguments: tf.Tensor) -> Any:
        counters, self._rates, sums = arguments
        self._seed, self._first_step, self._count = tf.unstack(counters)
        return sums

    def goes_on(self, index: tf.Tensor, kept: Any) -> tf.Tensor:
        return tf.logical_and(index < self._count, tf.math.is_finite(kept[0, 0]))

    def advance(self, batch: Any, index: tf.Tensor, kept: Any) -> Any:
        seed = tf.stack([self._seed, self._first_step + index])
        return kept + self._step(batch, seed, self._rates[index])

    def results(self, index: tf.Tensor, kept: Any) -> Any:
        return index, kept


class SumsOnGpu(Sums):
    """Gives what `Sums` does, and the host never waits for the GPU.

    Its condition uses only the host's counter, so it runs on after a loss that is not finite. The steps that
    it reports as done end with that one. XLA compiles the step alone, because a loop of its own would copy
    the condition to the host at each turn.
    """

    def __init__(self, step: Any, capacity: int, uses_xla: bool) -> None:
        super().__init__(step, capacity, uses_xla=False)
        self._compiles_step = uses_xla
        self._run_step = step

    def begin(self, *arguments: tf.Tensor) -> Any:
        sums = super().begin(*arguments)
        steps = self._first_step + tf.range(self._capacity)
        self._seeds = tf.stack([tf.fill([self._capacity], self._seed), steps], axis=1)
        if self._compiles_step:
            self._seeds = tf.cast(self._seeds, tf.int64)  # XLA takes all its arguments from the GPU's memory
            self._run_step = tf.function(self._step_from_wide_seed, autograph=False, jit_compile=True)
        return tf.constant(0, tf.int64), sums

    goes_on = Tally.goes_on

    def advance(self, batch: Any, index: tf.Tensor, kept: Any) -> Any:
        done, sums = kept
        done += tf.cast(tf.math.is_finite(sums[0, 0]), done.dtype)
        return done, sums + self._run_step(batch, self._seeds[index], self._rates[index])

    def results(self, index: tf.Tensor, kept: Any) -> Any:
        return kept

    def _step_from_wide_seed(self, batch: Any, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        return self._step(batch, tf.cast(seed, tf.int32), rates)


class LastLogs(Tally):
    """`loop(block, count)` gives what the last `step(batch)` has returned."""

    def specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([], tf.int32)]

    def begin(self, *arguments: tf.Tensor) -> Any:
        (self._count,) = arguments
        outputs = tensors_in(self._step.structured_outputs)
        self.shape_invariants = (tf.TensorShape([]), [each.shape for each in outputs])
        return [_zeros_like(each) for each in outputs]

    def advance(self, batch: Any, index: tf.Tensor, kept: Any) -> Any:
        return tensors_in(self._step(batch))

    def results(self, index: tf.Tensor, kept: Any) -> Any:
        return with_tensors(self._step.structured_outputs, kept)


def compiled_loop(
    step: Any, capacity: int, uses_xla: bool, tally: type[Tally] = Sums, batch_specs: Any = None
) -> Callable:
    """Return a function that runs the concrete function `step` on each batch of a block.

    Args:
        capacity: The most steps in a block.
        tally: Decides the function's other arguments, and its results.
        batch_specs: The batches of a block, if they are not those that the step was traced for. A known
            number of rows makes the step's shapes constants, and a narrower type is converted once.
    """
    key = None
    if tally.is_shareable and features.SHARED_LOOPS.is_usable():
        key = _graph_key(step, capacity, uses_xla, tally, batch_specs)
    if key is None:
        return _trace(step, tally(step, capacity, uses_xla), batch_specs)
    if key not in _remembered:
        loop = _trace(step, tally(step, capacity, uses_xla), batch_specs)
        place_of = {id(captured): place for place, captured in enumerate(step.captured_inputs)}
        _remembered[key] = loop, [place_of[id(captured)] for captured in loop.captured_inputs]
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.popitem(last=False)
    loop, places = _remembered[key]
    captured = [step.captured_inputs[place] for place in places]
    return lambda *arguments: call_with_captures(loop, arguments, captured)


def tensors_in(nest: Any) -> list[Any]:
    """Return the tensors or specs of a nest, with each composite one in its parts, and without None."""
    return [each for each in tf.nest.flatten(nest, expand_composites=True) if each is not None]


def with_tensors(nest: Any, tensors: Any) -> Any:
    """Return a nest like `nest`, with `tensors` in place of those that `tensors_in` lists."""
    remaining = iter(tensors)
    parts = tf.nest.flatten(nest, expand_composites=True)
    flat = [None if part is None else next(remaining) for part in parts]
    return tf.nest.pack_sequence_as(nest, flat, expand_composites=True)


def _trace(step: Any, tally: Tally, batch_specs: Any) -> Any:
    (step_specs, *_), _ = step.structured_input_signature

    def loop(block: Any, *arguments: tf.Tensor) -> Any:
        block = tf.nest.map_structure(lambda values, spec: tf.cast(values, spec.dtype), block, step_specs)

        def advance(index: tf.Tensor, kept: Any) -> tuple[tf.Tensor, Any]:
            batch = tf.nest.map_structure(lambda values: values[index], block)
            return index + 1, tally.advance(batch, index, kept)

        start = (0, tally.begin(*arguments))
        # The count is a tensor and the buffers have a fixed length, so that XLA compiles once.
        end = tf.while_loop(tally.goes_on, advance, start, tally.shape_invariants, parallel_iterations=1)
        return tally.results(*end)

    block_specs = tf.nest.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), batch_specs or step_specs
    )
    function = tf.function(loop, autograph=False, jit_compile=tally.compiles_loop)
    return function.get_concrete_function(block_specs, *tally.specs())


def _zeros_like(output: tf.Tensor) -> tf.Tensor:
    if not output.shape.rank:
        return tf.zeros([], output.dtype)
    return tf.zeros([size or 0 for size in output.shape], output.dtype)


def _graph_key(step: Any, *settings: object) -> str | None:
    """Return a key that only steps with the same computation share, or None if it is not worth keeping."""
    size = sum(variable.shape.num_elements() * variable.dtype.size for variable in step.variables)
    is_replicated = any(isinstance(variable, tf.distribute.DistributedValues) for variable in step.variables)
    devices = {captured.device for captured in step.captured_inputs}
    if size > _MOST_REMEMBERED_BYTES or is_replicated or len(devices) > 1:
        return None
    graph = step.graph.as_graph_def(add_shapes=True)
    if graph.library.function:  # their names differ from trace to trace
        return None
    wiring = [tensor.name for tensor in (*step.inputs, *step.outputs)]
    described = graph.SerializeToString(deterministic=True) + repr((wiring, devices, settings)).encode()
    return hashlib.sha256(described).hexdigest()
