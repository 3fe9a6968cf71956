"""A loop over a block's steps in which the host never waits for the GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.tasks.sums import Tensors


def trace_gpu_loop(step: Any, batch_specs: Mapping[str, tf.TensorSpec], capacity: int, uses_xla: bool) -> Any:
    """Trace a loop with the arguments and results that `compiled_loop` describes.

    Its condition uses only the host's counter, so it runs on after a loss that is not finite. The steps that
    it reports as done end with that one. XLA compiles the step alone, because a loop of its own would copy
    the condition to the host at each turn.

    Args:
        batch_specs: The batches of a block. A known number of rows turns the step's shapes into constants.
            Where the step takes a wider type, the whole block is converted once.
    """
    (step_specs, _, rates_spec), _ = step.structured_input_signature

    def loop(
        block: Tensors, counters: tf.Tensor, rates: tf.Tensor, sums: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        seed, first_step, count = tf.unstack(counters)
        block = {name: tf.cast(values, step_specs[name].dtype) for name, values in block.items()}
        seeds = tf.stack([tf.fill([capacity], seed), first_step + tf.range(capacity)], axis=1)
        run_step = step
        if uses_xla:
            seeds = tf.cast(seeds, tf.int64)  # XLA takes all its arguments from the GPU's memory
            run_step = _with_xla(step)

        def advance(index: tf.Tensor, done: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            batch = {name: values[index] for name, values in block.items()}
            done += tf.cast(tf.math.is_finite(sums[0, 0]), done.dtype)
            return index + 1, done, sums + run_step(batch, seeds[index], rates[index])

        start = (0, tf.constant(0, tf.int64), sums)
        _, done, sums = tf.while_loop(lambda index, *_: index < count, advance, start, parallel_iterations=1)
        return done, sums

    return tf.function(loop, autograph=False).get_concrete_function(
        {name: tf.TensorSpec([None, *spec.shape], spec.dtype) for name, spec in batch_specs.items()},
        tf.TensorSpec([3], tf.int32),
        tf.TensorSpec([capacity, *rates_spec.shape], tf.float32),
        tf.TensorSpec(step.structured_outputs.shape, tf.float32),
    )


def _with_xla(step: Any) -> Callable:
    def compiled_step(batch: Tensors, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        return step(batch, tf.cast(seed, tf.int32), rates)

    return tf.function(compiled_step, autograph=False, jit_compile=True)
