"""A traced step inside a `tf.while_loop`."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.tensorflow import call_with_captures
from orchestrator.engine.gpu_loop import trace_gpu_loop
from orchestrator.tasks.sums import Tensors

# Trials that differ only in their seed or rates have the same graph, and compiling it can take a third of a
# short trial. A remembered loop keeps the variables of its first run alive, so only small ones are kept.
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 4, 32 << 20
_remembered: OrderedDict[str, tuple[Any, list[int]]] = OrderedDict()


def compiled_loop(
    step: Any, capacity: int, uses_xla: bool, gpu_batch: Mapping[str, tf.TensorSpec] | None = None
) -> Callable:
    """`loop(block, [seed, first step, count], rates, sums)` gives the steps done and the new sums.

    `step(batch, seed, rates)` is a concrete function that gives a row of `[total, weight]` for each sum, the
    loss first. The loop ends early at a loss that is not finite. With `gpu_batch`, the types and shapes
    of a block's batches, it is the loop of `trace_gpu_loop`.
    """
    key = _graph_key(step, capacity, uses_xla, gpu_batch) if features.SHARED_LOOPS.is_usable() else None
    if key and key in _remembered:
        loop, places = _remembered[key]
    else:
        if gpu_batch:
            loop = trace_gpu_loop(step, gpu_batch, capacity, uses_xla)
        else:
            loop = _trace(step, capacity, uses_xla)
        if key is None:
            return loop
        place_of = {id(captured): place for place, captured in enumerate(step.captured_inputs)}
        places = [place_of[id(captured)] for captured in loop.captured_inputs]
        _remembered[key] = loop, places
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.popitem(last=False)
    captured = [step.captured_inputs[place] for place in places]
    return lambda *arguments: call_with_captures(loop, arguments, captured)


def _trace(step: Any, capacity: int, uses_xla: bool) -> Any:
    def loop(
        block: Tensors, counters: tf.Tensor, rates: tf.Tensor, sums: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        seed, first_step, count = tf.unstack(counters)

        def unfinished(index: tf.Tensor, sums: tf.Tensor) -> tf.Tensor:
            return tf.logical_and(index < count, tf.math.is_finite(sums[0, 0]))

        def advance(index: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = {name: values[index] for name, values in block.items()}
            return index + 1, sums + step(batch, tf.stack([seed, first_step + index]), rates[index])

        # The count is a tensor and the buffers have a fixed length, so that XLA compiles once.
        return tuple(tf.while_loop(unfinished, advance, (0, sums), parallel_iterations=1))

    (batch_specs, _, rates_spec), _ = step.structured_input_signature
    return tf.function(loop, autograph=False, jit_compile=uses_xla).get_concrete_function(
        {name: tf.TensorSpec([None, *spec.shape], spec.dtype) for name, spec in batch_specs.items()},
        tf.TensorSpec([3], tf.int32),
        tf.TensorSpec([capacity, *rates_spec.shape], tf.float32),
        tf.TensorSpec(step.structured_outputs.shape, tf.float32),
    )


def _graph_key(step: Any, *settings: object) -> str | None:
    """Equal only for steps that compute the same from what they capture. None if not worth remembering."""
    size = sum(variable.shape.num_elements() * variable.dtype.size for variable in step.variables)
    is_replicated = any(isinstance(variable, tf.distribute.DistributedValues) for variable in step.variables)
    devices = {captured.device for captured in step.captured_inputs}
    if size > _MOST_REMEMBERED_BYTES or is_replicated or len(devices) > 1:
        return None
    graph = step.graph.as_graph_def(add_shapes=True)
    if graph.library.function:  # their names differ from trace to trace
        return None
    wiring = [tensor.name for tensor in (*step.inputs, *step.outputs)], step.captured_inputs[0].device
    described = graph.SerializeToString(deterministic=True) + repr((wiring, settings)).encode()
    return hashlib.sha256(described).hexdigest()
