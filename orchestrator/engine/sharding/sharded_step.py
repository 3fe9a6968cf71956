"""One optimizer step from the gradients of a batch's shards, the same on every worker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from orchestrator.engine.sharding.collectives import kept_apart
from orchestrator.engine.sharding.forward_state import ForwardState
from orchestrator.engine.sharding.readers import PLACES, shard_of
from orchestrator.tasks.gradients import Gradients, seed_for_slice
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Sum, Tensors

_SEED = tf.TensorSpec([2], tf.int32)


@dataclass(frozen=True)
class StepParts:
    """A step in two halves.

    `differentiate(batch, seed, micro_batches)` gives the sums, and the gradients of their mean loss. With no
    `optimizer`, the step only updates metrics. `trace` makes a concrete function of a batch and a seed.
    """

    differentiate: Callable[[Tensors, tf.Tensor, int], tuple[dict[str, Sum], Gradients]]
    optimizer: keras.Optimizer | None
    signature: Mapping[str, tf.TensorSpec]
    trace: Callable[..., Any] = traced


@dataclass(frozen=True)
class ShardedStep:
    step: Any  # a concrete function, as `compiled_loop` takes it
    sum_names: list[str]
    vector_bytes: int  # what one shard adds to the sum


def trace_sharded_step(
    parts: StepParts,
    micro_batches: int,
    rate_variables: Sequence[keras.Variable],
    own_shards: int,
    add_up: Callable[[Iterable[tf.Tensor]], tf.Tensor],
) -> ShardedStep:
    """Each shard's gradients, sums and changes of state are one vector, and `add_up` totals all shards'."""
    names: list[str] = []
    trained: list[keras.Variable] = []

    def differentiate(batch: Tensors, seed: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        sums, gradients = parts.differentiate(batch, seed, micro_batches)
        names[:] = ["loss", *sorted(sums.keys() - {"loss"})]
        trained[:] = [variable for _, variable in gradients]
        return tf.stack([tf.stack(sums[name]) for name in names]), [gradient for gradient, _ in gradients]

    forward = parts.trace(differentiate, dict(parts.signature), _SEED)
    state = ForwardState(forward)
    shapes = [(len(names), 2), *(tuple(variable.shape) for variable in (*trained, *state.merged))]
    is_double = any(tf.as_dtype(variable.dtype) == tf.float64 for variable in (*trained, *state.merged))
    dtype = tf.float64 if is_double else tf.float32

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
        pieces = tf.split(vector, [tf.TensorShape(shape).num_elements() for shape in shapes])
        sums, *totals = map(tf.reshape, pieces, shapes)
        state.add(totals[len(trained) :])
        for index, rate in enumerate(rate_variables):
            rate.assign(rates[index])
        if parts.optimizer and trained:
            weight = tf.maximum(sums[0, 1], 1e-12)
            pairs = zip(totals, trained, strict=False)
            parts.optimizer.apply_gradients(
                [(tf.cast(total / weight, variable.dtype), variable) for total, variable in pairs]
            )
        return tf.cast(sums, tf.float32)

    vector_spec = tf.TensorSpec([sum(tf.TensorShape(shape).num_elements() for shape in shapes)], dtype)
    rates_spec = tf.TensorSpec([len(rate_variables)], tf.float32)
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
    vector_bytes = vector_spec.shape[0] * dtype.size
    return ShardedStep(traced(step, share_spec, _SEED, rates_spec), names, vector_bytes)
