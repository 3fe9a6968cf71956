"""What a script's callbacks can get at, as far as their attributes, closures and globals show."""

import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from orchestrator.engine.python_state.object_graph import (
    children_of,
    is_users_function,
    is_users_module,
    names_in,
    reachable,
)

_TRAIN_FUNCTION_NAMES = frozenset({"make_train_function", "train_function"})


def reachable_arrays(callback: Any, model: keras.Model) -> list[np.ndarray]:
    """Return the arrays that a callback could write to."""
    return [
        each for each in _reachable(callback, model) if isinstance(each, np.ndarray) and each.flags.writeable
    ]


def replaces_train_function(callback: Any, model: keras.Model) -> bool:
    """Return whether the code of a callback, or the script's code that it calls, names that function."""
    # A library's callback is not followed, but its own methods are read.
    members = [each for kind in type(callback).__mro__ for each in vars(kind).values()]
    functions = filter(inspect.isfunction, [*members, *_reachable(callback, model)])
    return any(name in _TRAIN_FUNCTION_NAMES for each in functions for name in names_in(each.__code__))


def _reachable(callback: Any, model: keras.Model) -> Iterator[Any]:
    return reachable([callback], lambda value: _referents(value, model))


def _referents(value: Any, model: keras.Model) -> Iterator[Any]:
    for _, child in children_of("", value):
        yield child
    if is_users_function(value):
        yield from _members_named_by(value, model)


def _members_named_by(function: Any, model: keras.Model) -> Iterator[Any]:
    """Yield what the function may mean by `self.model.NAME`, or by `MODULE.NAME` for the script's modules."""
    names = set(names_in(function.__code__))
    modules = filter(is_users_module, map(function.__globals__.get, names))
    for owner in [model, *modules]:
        for name in names:
            member = inspect.getattr_static(owner, name, None)
            if not inspect.isfunction(member) or is_users_function(member):
                yield member
