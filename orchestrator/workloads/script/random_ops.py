"""Trace `tf.random.normal` and its kin as operations whose state is a variable, which a checkpoint can hold.

A seeded script draws just what it does under Python.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.compat.tensorflow import global_seed, random_ops_replaced, untracked_variable
from orchestrator.engine.hashing import hashed
from orchestrator.engine.random_ops import COUNTER_NAME, STATELESS, is_replaceable, options_of, seeds_of
from orchestrator.workloads.script.seeds import Seeds


class RandomCounters:
    """The counters of some traced functions. `salt()` tells these functions from all others in the script.

    Args:
        on_host: Whether the functions run on the host even where there is a GPU, as those of `tf.data` do.
    """

    def __init__(self, seeds: Seeds, salt: Callable[[], object], on_host: bool = False) -> None:
        self._on_host = on_host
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
            pair = seeds_of(named)
            if not is_replaceable() or (only_unseeded and pair not in unseeded):
                return original(*arguments, **named)
            uses[pair] += 1
            counter = self._counter(f"{function}/{pair[0]}/{pair[1]}/{uses[pair]}")
            return STATELESS[name](counter, pair, *arguments, **options_of(named))

        with random_ops_replaced(seeds_for, {name: functools.partial(operation, name) for name in STATELESS}):
            yield

    def _counter(self, name: str) -> tf.Variable:
        if name not in self._variables:
            with tf.init_scope(), tf.device("CPU:0") if self._on_host else contextlib.nullcontext():
                self._variables[name] = untracked_variable(self._restored.get(name, 0), COUNTER_NAME)
        return self._variables[name]
