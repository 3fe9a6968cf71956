"""Make the `tf.random` operations of a config's step draw from that step's seed.

Each operation gets a counter, and each call of the step first sets its counters from its seed. The numbers
are then a function of the seed, and a checkpoint has nothing to hold.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.analysis.graph import stateful_random_ops
from orchestrator.compat.tensorflow import global_seed, random_ops_replaced, untracked_variable
from orchestrator.engine.hashing import hashed
from orchestrator.engine.random_ops import (
    COUNTER_NAME,
    MORE_STATELESS,
    STATELESS,
    is_replaceable,
    options_of,
    seeds_of,
)
from orchestrator.errors import UserError
from orchestrator.tasks.model_graph import traced

_NAME = f"step_{COUNTER_NAME}"
_OPERATIONS = STATELESS | MORE_STATELESS
# Philox's keys. They leave out the run's seed, since a user's `tf.function` may serve several runs.
_UNSEEDED, _SEEDED = 1, 2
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
        _set_counters(counters, arguments[1] if takes_seed else tf.zeros([2], tf.int32))
        return concrete(*arguments)

    return traced(from_seed, *specs)


def is_set_from_seed(variable: tf.Variable) -> bool:
    """Whether a variable is one of these counters, whose value between two steps means nothing."""
    return _NAME in variable.name


def _traced_with_counters(function: Callable, *specs: Any) -> Any:
    numbers = itertools.count()

    def seeds_for(original: Callable, op_seed: int | None) -> tuple[int, int]:
        if tf.executing_eagerly():
            return original(op_seed)
        if op_seed is None:
            return _UNSEEDED, 0
        return _SEEDED, hashed(int(op_seed))

    def operation(name: str, original: Callable, /, *arguments: Any, **named: Any) -> tf.Tensor:
        if not is_replaceable():
            return original(*arguments, **named)
        # Only the initializer of a variable that is made during the trace draws from this first value.
        variable = untracked_variable(hashed(global_seed(), next(numbers), bits=_START_BITS), _NAME)
        seeds = seeds_of(named)
        _counters[id(variable.handle)] = _Counter(variable, is_seeded=seeds[0] == _SEEDED)
        return _OPERATIONS[name](variable, seeds, *arguments, **options_of(named))

    with random_ops_replaced(seeds_for, {name: functools.partial(operation, name) for name in _OPERATIONS}):
        return traced(function, *specs)


def _set_counters(counters: list[_Counter], seed: tf.Tensor) -> None:
    own_seed = tf.random.experimental.stateless_fold_in(seed, _SALT)
    starts = tf.random.stateless_uniform([1 + len(counters)], own_seed, 0, 1 << _START_BITS, tf.int64)
    for place, counter in enumerate(counters, start=1):
        # As in TensorFlow, two operations with the same seed draw the same numbers.
        counter.variable.assign(starts[0] if counter.is_seeded else starts[place])
