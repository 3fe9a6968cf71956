"""Trace `tf.random.normal` and its kin as operations whose state is a variable, which a checkpoint can hold.

A seeded script draws just what it does under Python.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from orchestrator.compat.tensorflow import untracked_variable
from orchestrator.engine.hashing import hashed
from orchestrator.engine.random_ops import COUNTER_NAME, STATELESS, SeedPair, drawing_from_counters
from orchestrator.workloads.script.seeds import Seeds


class RandomCounters:
    """The counters of some traced functions. `salt()` tells these functions from all others in the script.

    Args:
        on_host: Whether the functions run on the host even where there is a GPU, as those of `tf.data` do.
    """

    def __init__(self, seeds: Seeds, salt: Callable[[], object], on_host: bool = False) -> None:
        self._on_host = on_host
        self._seeds = seeds
        self._salt = functools.cache(salt)
        self._variables: dict[str, tf.Variable] = {}
        self._restored: dict[str, int] = {}

    def state(self) -> dict[str, int]:
        return self._restored | {name: int(variable.numpy()) for name, variable in self._variables.items()}

    def restore(self, state: Mapping[str, int]) -> None:
        """Set the counters, also those of functions that are traced later."""
        self._restored = dict(state)
        for name, variable in self._variables.items():
            variable.assign(state.get(name, 0))

    def tracing(self, function: str, only_unseeded: bool = False) -> contextlib.AbstractContextManager[None]:
        """Trace the function of this name within this. `only_unseeded` leaves seeded operations alone."""
        unseeded: set[SeedPair] = set()
        uses: collections.Counter[SeedPair] = collections.Counter()

        def seeds_for(original: Callable, operation_seed: int | None) -> SeedPair:
            if operation_seed is not None or self._seeds.scripts_own is not None:
                return original(operation_seed)
            # Under our global seed alone, every function would draw the same numbers.
            pair = hashed(self._seeds.seed, self._salt(), function), len(unseeded) + 1
            unseeded.add(pair)
            return pair

        def counter_for(pair: SeedPair) -> tf.Variable | None:
            if only_unseeded and pair not in unseeded:
                return None
            uses[pair] += 1
            return self._counter(f"{function}/{pair[0]}/{pair[1]}/{uses[pair]}")

        return drawing_from_counters(STATELESS, seeds_for, counter_for)

    def _counter(self, name: str) -> tf.Variable:
        if name not in self._variables:
            with tf.init_scope(), contextlib.ExitStack() as scopes:
                if self._on_host:
                    scopes.enter_context(tf.device("CPU:0"))
                self._variables[name] = untracked_variable(self._restored.get(name, 0), COUNTER_NAME)
        return self._variables[name]
