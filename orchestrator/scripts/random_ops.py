"""Trace `tf.random.normal` and its kin as operations whose state is a variable, which a checkpoint can hold.

TensorFlow's kernels keep a Philox counter inside themselves. The stateless kernels give the same numbers from
the same key and counter, so a seeded script draws just what it does under Python.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.compat.tensorflow import global_seed, random_ops_replaced, untracked_variable
from orchestrator.scripts.seeds import Seeds, hashed

COUNTER_NAME = "random_counter"
_PHILOX = 1
_RESERVED_FOR_EACH_VALUE = 256  # what the stateful kernels skip


class RandomCounters:
    """The counters of some traced functions. `salt()` tells these functions from all others in the script."""

    def __init__(self, seeds: Seeds, salt: Callable[[], object]) -> None:
        self._seeds, self._salt = seeds, functools.cache(salt)
        self._variables: dict[str, tf.Variable] = {}
        self._restored: dict[str, int] = {}

    def state(self) -> dict[str, int]:
        return self._restored | {name: int(variable.numpy()) for name, variable in self._variables.items()}

    def restore(self, state: Mapping[str, int]) -> None:
        """A function that is traced later starts from its stored counters too."""
        self._restored = dict(state)
        for name, variable in self._variables.items():
            variable.assign(state.get(name, 0))

    @contextlib.contextmanager
    def tracing(self, function: str, only_unseeded: bool = False) -> Iterator[None]:
        """Around the tracing of the function of this name. `only_unseeded` leaves seeded operations alone."""
        unseeded: set[tuple[int, int]] = set()
        uses: collections.Counter[object] = collections.Counter()

        def seeds_for(original: Callable, op_seed: int | None) -> tuple[int, int]:
            if (
                op_seed is not None
                or tf.executing_eagerly()
                or global_seed() not in (None, self._seeds.for_tensorflow)
            ):
                return original(op_seed)
            # Under our global seed alone, every function would draw the same numbers.
            pair = hashed(self._seeds.seed, self._salt(), function), len(unseeded) + 1
            unseeded.add(pair)
            return pair

        def operation(name: str, original: Callable, /, *arguments: Any, **named: Any) -> tf.Tensor:
            pair = named.get("seed", 0), named.get("seed2", 0)
            # `tf.vectorized_map`, whose scope this is, cannot convert a change of a variable.
            is_vectorized = "loop_body" in tf.get_current_name_scope()
            if tf.executing_eagerly() or is_vectorized or (only_unseeded and pair not in unseeded):
                return original(*arguments, **named)
            uses[pair] += 1
            counter = self._counter(f"{function}/{pair[0]}/{pair[1]}/{uses[pair]}")
            options = {key: value for key, value in named.items() if key not in ("seed", "seed2", "name")}
            return _STATELESS[name](counter, pair, *arguments, **options)

        with random_ops_replaced(
            seeds_for, {name: functools.partial(operation, name) for name in _STATELESS}
        ):
            yield

    def _counter(self, name: str) -> tf.Variable:
        if name not in self._variables:
            self._variables[name] = untracked_variable(self._restored.get(name, 0), COUNTER_NAME)
        return self._variables[name]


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


# By the names of TensorFlow's own functions. The last two draw other numbers than those do.
_STATELESS: dict[str, Callable] = {
    "random_standard_normal": _philox(tf.raw_ops.StatelessRandomNormalV2, "dtype"),
    "truncated_normal": _philox(tf.raw_ops.StatelessTruncatedNormalV2, "dtype"),
    "random_uniform": _philox(tf.raw_ops.StatelessRandomUniformV2, "dtype"),
    "random_uniform_int": _philox(tf.raw_ops.StatelessRandomUniformIntV2, "minval", "maxval"),
    "random_shuffle": _shuffle,
    "multinomial": _categorical,
}
