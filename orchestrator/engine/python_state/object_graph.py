"""Which Python objects a script's callbacks and functions lead to, and by what path."""

import argparse
import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import CALLBACK_RESOURCES
from orchestrator.runtime.stacks import is_users_file

SCALARS = frozenset({type(None), bool, int, float, str})
CONTAINERS = (dict, list, tuple, collections.deque)
KERAS_OBJECTS = (keras.Layer, keras.Optimizer, keras.Metric)
ABSENT = object()
_WITHOUT_CHILDREN = SCALARS | {bytes}
_PLAIN_HOLDERS = (keras.callbacks.Callback, keras.utils.PyDataset, types.SimpleNamespace, argparse.Namespace)

Entries = Iterable[tuple[Any, Any]]  # objects, each after its path


@dataclass(frozen=True)
class Binding:
    """A global of a module, or an attribute of a class."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, ABSENT)
        return vars(self.owner).get(self.name, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


def walk(
    roots: Entries,
    children: Callable[[Any, Any], Entries],
    skipped: Iterable[Any] = (),
    is_leaf: Callable[[Any], bool] | None = None,
) -> Iterator[tuple[Any, Any]]:
    """Yield each object that the roots lead to, with the first path that reaches it.

    Checkpoints know objects by these paths, so the order must stay breadth first.

    Args:
        children: Returns the entries that a path and its object lead to.
        skipped: Objects that are neither yielded nor entered.
        is_leaf: Tells the values that are not entered, and are yielded at each of their paths.
    """
    seen = {id(each): each for each in skipped}  # holds them, since a freed object's id is used again
    paths = set()
    pending = collections.deque(roots)
    while pending:
        path, value = pending.popleft()
        if path in paths or id(value) in seen:
            continue
        paths.add(path)
        yield path, value
        if not (is_leaf and is_leaf(value)):
            seen[id(value)] = value
            pending.extend(children(path, value))


def reachable(roots: Iterable[Any], referents: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Walk without paths, and yield each object that is more than a scalar or bytes."""

    def by_id(values: Iterable[Any]) -> Entries:
        return [(id(each), each) for each in values if type(each) not in _WITHOUT_CHILDREN]

    for _, value in walk(by_id(roots), lambda _, parent: by_id(referents(parent))):
        yield value


def children_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds of the user's state. A container's scalars are left out."""
    if isinstance(value, Binding):
        yield f"{path}:", value.get()
    elif isinstance(value, types.CellType):
        yield f"{path}:", cell_contents(value)
    elif isinstance(value, CONTAINERS):
        yield from items_of(path, value, scalars=False)
    elif isinstance(value, types.MethodType):
        yield f"{path}.__self__", value.__self__
        yield f"{path}.__func__", value.__func__
    elif isinstance(value, functools.partial):
        yield from children_of(path, [value.func, value.args, value.keywords])
    elif isinstance(value, types.FunctionType):
        yield from _used_by(path, value)
    elif isinstance(value, type):
        yield from _members_of(value)
    elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
        yield f"{path}.state", value.state
    elif isinstance(value, KERAS_OBJECTS):
        yield from children_of(f"{path}.variables", list(value.variables))
    elif (attributes := attributes_of(value)) is not None:
        for name, each in attributes.items():
            yield f"{path}.{name}", each
        for kind in type(value).__mro__:
            yield f"class {kind.__qualname__}", kind


def items_of(path: str, container: Any, scalars: bool) -> Iterator[tuple[str, Any]]:
    """Yield either the scalars in a container, or all its other items."""
    items: Entries = enumerate(container)
    if isinstance(container, dict):
        items = container.items()
    for key, each in items:
        if (type(each) in SCALARS) is scalars:
            yield f"{path}[{key!r}]", each


def _members_of(kind: type) -> Iterator[tuple[str, Any]]:
    if not is_users_class(kind):
        return
    for name, member in vars(kind).items():
        if not name.startswith("__") or isinstance(member, types.FunctionType):
            yield f"{kind.__qualname__}.{name}", Binding(kind, name)


def _used_by(path: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the closure, the defaults and the globals of one of the user's functions."""
    if not is_users_function(function):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"{path}.{name}", cell
    yield f"{path}.__defaults__", function.__defaults__
    for name in names_in(function.__code__):
        yield f"{function.__module__}.{name}", Binding(function.__globals__, name)


def names_in(outermost: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that this code names, in its inner functions too.

    The order decides the paths that checkpoints know objects by, so it must stay breadth first.
    """
    codes = [outermost]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        yield from code.co_names


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return an object's attributes, or None if they are its library's own business."""
    if isinstance(value, KERAS_OBJECTS):
        return {name: each for name, each in vars(value).items() if name[0] != "_" and type(each) in SCALARS}
    if not hasattr(value, "__dict__"):
        return None
    if not (isinstance(value, _PLAIN_HOLDERS) or is_users_class(type(value))):
        return None
    ignored = [
        name for kind, names in CALLBACK_RESOURCES.items() if isinstance(value, kind) for name in names
    ]
    return {name: each for name, each in vars(value).items() if name not in ignored}


def is_users_class(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    module = sys.modules.get(getattr(kind, "__module__", ""))
    is_in_notebook = getattr(module, "__name__", "") == "__main__" and not hasattr(module, "__file__")
    return is_in_notebook or is_users_file(getattr(module, "__file__", None) or "<>")


def is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename)


def is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_users_file(vars(value).get("__file__") or "<>")


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT
