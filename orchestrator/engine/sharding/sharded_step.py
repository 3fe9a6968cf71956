"""One optimizer step from the gradients of a batch's shards, the same on every worker."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.sharding.collectives import kept_apart
from orchestrator.engine.sharding.forward_state import ForwardState
from orchestrator.engine.sharding.readers import PLACES, shard_of
from orchestrator.engine.steps.base import StepParts, stacked_sums
from orchestrator.tasks.gradients import seed_for_slice
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Tensors

_SEED = tf.TensorSpec([2], tf.int32)


def trace_sharded_step(
    parts: StepParts,
    micro_batches: int,
    learning_rates: LearningRates,
    own_shards: int,
    add_up: Callable[[Iterable[tf.Tensor]], tf.Tensor],
    sum_names: list[str],
) -> Any:
    """Return the step as the tally `Sums` takes it, and put the names of its sums into `sum_names`.

    Each shard's gradients, sums and changes of state are one vector, and `add_up` totals all shards'.
    """
    trained: list[keras.Variable] = []

    def differentiate(batch: Tensors, seed: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        sums, gradients = parts.differentiate(batch, seed, micro_batches)
        trained[:] = [variable for _, variable in gradients]
        return stacked_sums(sums, sum_names), [gradient for gradient, _ in gradients]

    forward = parts.trace(differentiate, dict(parts.signature), _SEED)
    state = ForwardState(forward)
    shapes = [(len(sum_names), 2), *(tuple(variable.shape) for variable in (*trained, *state.merged))]
    dtype = tf.float32
    if any(tf.as_dtype(variable.dtype) == tf.float64 for variable in (*trained, *state.merged)):
        dtype = tf.float64
    sizes = [tf.TensorShape(shape).num_elements() for shape in shapes]

    def to_vector(batch: Tensors, seed: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        number, start, rows, batch_rows = tf.unstack(place)
        seed = seed_for_slice(seed, number)
        (sums, gradients), changes = state.isolated(seed, lambda: forward(batch, seed))
        sums = tf.where(rows > 0, sums, 0.0)
        weights = [*[sums[0, 1]] * len(gradients), *state.weights(start, rows, batch_rows)]
        weighted = (
            tf.cast(values, dtype) * tf.cast(weight, dtype)
            for values, weight in zip([*gradients, *changes], weights, strict=True)
        )
        return tf.concat([tf.reshape(values, [-1]) for values in (tf.cast(sums, dtype), *weighted)], 0)

    def update(vector: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        pieces = tf.split(vector, sizes)
        sums, *totals = map(tf.reshape, pieces, shapes)
        state.add(totals[len(trained) :])
        learning_rates.assign(rates)
        if parts.optimizer and trained:
            weight = tf.maximum(sums[0, 1], 1e-12)
            pairs = zip(totals, trained, strict=False)
            parts.optimizer.apply_gradients(
                [(tf.cast(total / weight, variable.dtype), variable) for total, variable in pairs]
            )
        return tf.cast(sums, tf.float32)

    vector_spec = tf.TensorSpec([sum(sizes)], dtype)
    rates_spec = tf.TensorSpec([len(learning_rates.variables)], tf.float32)
    shard = kept_apart(to_vector, dict(parts.signature), _SEED, tf.TensorSpec([4], tf.int32))
    apply = kept_apart(update, vector_spec, rates_spec)

    def step(share: Tensors, seed: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        vectors = (
            tf.reshape(shard(shard_of(share, local), seed, share[PLACES][local]), vector_spec.shape)
            for local in range(own_shards)
        )
        return apply(add_up(vectors), rates)

    share_spec = {PLACES: tf.TensorSpec([own_shards, 4], tf.int32)} | {
        f"{local}/{name}": spec for local in range(own_shards) for name, spec in parts.signature.items()
    }
    return traced(step, share_spec, _SEED, rates_spec)
