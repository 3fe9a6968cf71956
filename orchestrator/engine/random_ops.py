"""Stateless forms of `tf.random.normal` and its kin, whose only state is a counter in a variable.

TensorFlow's kernels keep a Philox counter inside themselves, where nothing can save or set it. The stateless
kernels give the same numbers from the same key and counter.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orchestrator.engine.hashing import hashed

COUNTER_NAME = "random_counter"
_PHILOX = 1
_RESERVED_FOR_EACH_VALUE = 256  # what the stateful kernels skip


def is_replaceable() -> bool:
    """Whether a random operation that is being called can be given a counter."""
    # `tf.vectorized_map`, whose scope this is, cannot convert a change of a variable.
    is_vectorized = "loop_body" in tf.get_current_name_scope()
    return not (tf.executing_eagerly() or is_vectorized)


def seeds_of(named: dict[str, Any]) -> tuple[int, int]:
    """The two seeds among a stateful operation's named arguments."""
    return named.get("seed", 0), named.get("seed2", 0)


def options_of(named: dict[str, Any]) -> dict[str, Any]:
    """The named arguments that the stateless form takes too."""
    return {key: value for key, value in named.items() if key not in ("seed", "seed2", "name")}


def _advance(counter: tf.Variable, amount: Any) -> tf.Tensor:
    return counter.assign_add(amount) - amount


def _philox(kernel: Callable, *parameters: str) -> Callable:
    def draw(counter: tf.Variable, seeds: tuple[int, int], shape: Any, *more: Any, **named: Any) -> tf.Tensor:
        start = _advance(counter, tf.reduce_prod(tf.cast(shape, tf.int64)) * _RESERVED_FOR_EACH_VALUE)
        position = tf.bitcast(tf.stack([start, tf.constant(seeds[1], tf.int64)]), tf.uint64)
        named |= dict(zip(parameters, more, strict=False))
        return kernel(
            shape=shape, key=tf.constant([seeds[0]], tf.uint64), counter=position, alg=_PHILOX, **named
        )

    return draw


def _next_seed(counter: tf.Variable, seeds: tuple[int, int]) -> tf.Tensor:
    return tf.stack([tf.constant(hashed(seeds), tf.int64), _advance(counter, 1)])


def _shuffle(counter: tf.Variable, seeds: tuple[int, int], value: Any) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(value, _next_seed(counter, seeds))


def _categorical(
    counter: tf.Variable, seeds: tuple[int, int], logits: Any, num_samples: Any, output_dtype: Any = None
) -> tf.Tensor:
    return tf.random.stateless_categorical(
        logits, num_samples, _next_seed(counter, seeds), output_dtype or tf.int64
    )


def _gamma(counter: tf.Variable, seeds: tuple[int, int], shape: Any, alpha: Any) -> tf.Tensor:
    whole_shape = tf.concat([tf.cast(shape, tf.int32), tf.shape(alpha)], axis=0)
    return tf.random.stateless_gamma(whole_shape, _next_seed(counter, seeds), alpha, dtype=alpha.dtype)


def _poisson(counter: tf.Variable, seeds: tuple[int, int], shape: Any, rate: Any, dtype: Any) -> tf.Tensor:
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
