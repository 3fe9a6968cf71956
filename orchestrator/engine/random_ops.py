"""Stateless forms of `tf.random.normal` and its kin, whose only state is a counter in a variable.

TensorFlow's kernels keep a Philox counter inside themselves, where nothing can save or set it. The stateless
kernels give the same numbers from the same key and counter.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from orchestrator.compat.tensorflow import random_ops_replaced
from orchestrator.engine.hashing import hashed

SeedPair = tuple[int, int]
COUNTER_NAME = "random_counter"
_PHILOX = 1
_RESERVED_FOR_EACH_VALUE = 256  # what the stateful kernels skip


def drawing_from_counters(
    operations: Mapping[str, Callable],
    seeds_for: Callable[[Callable, int | None], SeedPair],
    counter_for: Callable[[SeedPair], tf.Variable | None],
) -> AbstractContextManager[None]:
    """Trace random operations in their stateless forms within the block.

    Args:
        operations: The stateless forms, such as `STATELESS`.
        seeds_for: Gives a traced operation's seeds, from TensorFlow's function for that and its own seed.
        counter_for: Gives the counter of the next operation with these seeds. None leaves it as it is.
    """

    def choose_seeds(original: Callable, operation_seed: int | None) -> SeedPair:
        if tf.executing_eagerly():
            return original(operation_seed)
        return seeds_for(original, operation_seed)

    def draw(stateless: Callable, original: Callable, /, *arguments: Any, **named: Any) -> tf.Tensor:
        seeds = named.get("seed", 0), named.get("seed2", 0)
        # `tf.vectorized_map`, whose scope this is, cannot convert a change of a variable.
        is_vectorized = "loop_body" in tf.get_current_name_scope()
        if tf.executing_eagerly() or is_vectorized or (counter := counter_for(seeds)) is None:
            return original(*arguments, **named)
        options = {key: value for key, value in named.items() if key not in ("seed", "seed2", "name")}
        return stateless(counter, seeds, *arguments, **options)

    interceptors = {name: functools.partial(draw, stateless) for name, stateless in operations.items()}
    return random_ops_replaced(choose_seeds, interceptors)


def _advance(counter: tf.Variable, amount: Any) -> tf.Tensor:
    return counter.assign_add(amount) - amount


def _philox(kernel: Callable, *parameters: str) -> Callable:
    def draw(counter: tf.Variable, seeds: SeedPair, shape: Any, *more: Any, **named: Any) -> tf.Tensor:
        start = _advance(counter, tf.reduce_prod(tf.cast(shape, tf.int64)) * _RESERVED_FOR_EACH_VALUE)
        position = tf.bitcast(tf.stack([start, tf.constant(seeds[1], tf.int64)]), tf.uint64)
        named |= dict(zip(parameters, more, strict=False))
        return kernel(
            shape=shape, key=tf.constant([seeds[0]], tf.uint64), counter=position, alg=_PHILOX, **named
        )

    return draw


def _next_seed(counter: tf.Variable, seeds: SeedPair) -> tf.Tensor:
    return tf.stack([tf.constant(hashed(seeds), tf.int64), _advance(counter, 1)])


def _shuffle(counter: tf.Variable, seeds: SeedPair, value: Any) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(value, _next_seed(counter, seeds))


def _categorical(
    counter: tf.Variable, seeds: SeedPair, logits: Any, num_samples: Any, output_dtype: Any = None
) -> tf.Tensor:
    return tf.random.stateless_categorical(
        logits, num_samples, _next_seed(counter, seeds), output_dtype or tf.int64
    )


def _gamma(counter: tf.Variable, seeds: SeedPair, shape: Any, alpha: Any) -> tf.Tensor:
    whole_shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(alpha)], axis=0)
    return tf.random.stateless_gamma(whole_shape, _next_seed(counter, seeds), alpha, dtype=alpha.dtype)


def _poisson(counter: tf.Variable, seeds: SeedPair, shape: Any, rate: Any, dtype: Any) -> tf.Tensor:
    whole_shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(rate)], axis=0)
    return tf.random.stateless_poisson(whole_shape, _next_seed(counter, seeds), rate, dtype)


# By the names of TensorFlow's own functions. The last two draw other numbers than those do.
STATELESS: dict[str, Callable] = {
    "random_standard_normal": _philox(tf.raw_ops.StatelessRandomNormalV2, "dtype"),
    "truncated_normal": _philox(tf.raw_ops.StatelessTruncatedNormalV2, "dtype"),
    "random_uniform": _philox(tf.raw_ops.StatelessRandomUniformV2, "dtype"),
    "random_uniform_int": _philox(tf.raw_ops.StatelessRandomUniformIntV2, "minval", "maxval"),
    "random_shuffle": _shuffle,
    "multinomial": _categorical,
}
# These draw other numbers too, so a script, which must draw what it does under Python, goes without them.
MORE_STATELESS: dict[str, Callable] = {"random_gamma": _gamma, "random_poisson_v2": _poisson}
