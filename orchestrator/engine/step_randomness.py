"""Make the `tf.random` operations of a config's step draw from that step's seed.

Each operation gets a counter, and each call of the step first sets its counters from its seed. The numbers
are then a function of the seed, and a checkpoint has nothing to hold.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.analysis.graph import stateful_random_ops
from orchestrator.compat.tensorflow import global_seed, untracked_variable
from orchestrator.engine.hashing import hashed
from orchestrator.engine.random_ops import (
    COUNTER_NAME,
    MORE_STATELESS,
    STATELESS,
    SeedPair,
    drawing_from_counters,
)
from orchestrator.errors import UserError
from orchestrator.tasks.model_graph import traced

_NAME = f"step_{COUNTER_NAME}"
# Philox's keys. They leave out the run's seed, since a user's `tf.function` may serve several runs.
_UNSEEDED = 1
_SEEDED = 2
_START_BITS = 62
# Keeps the counters' starts apart from what the user's own stateless operations draw from the step's seed.
_SALT = 0x5EED


@dataclass(frozen=True)
class _Counter:
    variable: tf.Variable
    is_seeded: bool


# By the id of the variable's handle. A traced function does not keep its variables alive.
_counters: dict[int, _Counter] = {}


def traced_from_seed(function: Callable, *specs: Any, takes_seed: bool = True) -> Any:
    """Trace `function`, so that it draws the same random numbers whenever it is given the same seed.

    Args:
        takes_seed: Whether its second argument is the seed. If not, every call draws the same numbers.

    Raises:
        UserError: It has a random operation with no stateless form.
    """
    concrete = _traced_with_counters(function, *specs)
    if names := stateful_random_ops(concrete):
        raise UserError(
            f"The model or the task uses stateful random ops that cannot be resumed: {', '.join(names)}.\n"
            "Use tf.random.stateless_* with the step's seed, "
            "or keras.random with a keras.random.SeedGenerator."
        )
    counters = [_counters[id(handle)] for handle in concrete.captured_inputs if id(handle) in _counters]
    if not counters:
        return concrete

    def from_seed(*arguments: Any) -> Any:
        if takes_seed:
            _set_counters(counters, arguments[1])
        else:
            _set_counters(counters, tf.zeros([2], tf.int32))
        return concrete(*arguments)

    return traced(from_seed, *specs)


def is_set_from_seed(variable: tf.Variable) -> bool:
    """Return whether a variable is one of these counters, whose value between two steps means nothing."""
    return _NAME in variable.name


def _traced_with_counters(function: Callable, *specs: Any) -> Any:
    numbers = itertools.count()

    def new_counter(seeds: SeedPair) -> tf.Variable:
        # Only the initializer of a variable that is made during the trace draws from this first value.
        variable = untracked_variable(hashed(global_seed(), next(numbers), bits=_START_BITS), _NAME)
        _counters[id(variable.handle)] = _Counter(variable, is_seeded=seeds[0] == _SEEDED)
        return variable

    with drawing_from_counters(STATELESS | MORE_STATELESS, _seeds_for, new_counter):
        return traced(function, *specs)


def _seeds_for(_original: Callable, operation_seed: int | None) -> SeedPair:
    if operation_seed is None:
        return _UNSEEDED, 0
    return _SEEDED, hashed(int(operation_seed))


def _set_counters(counters: list[_Counter], seed: tf.Tensor) -> None:
    own_seed = tf.random.experimental.stateless_fold_in(seed, _SALT)
    starts = tf.random.stateless_uniform([1 + len(counters)], own_seed, 0, 1 << _START_BITS, tf.int64)
    for place, counter in enumerate(counters, start=1):
        if counter.is_seeded:
            place = 0  # as in TensorFlow, two operations with the same seed draw the same numbers
        counter.variable.assign(starts[place])
