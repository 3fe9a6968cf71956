"""Which Python objects a script's callbacks and functions lead to, and by what path."""

import argparse
import collections
import functools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import CALLBACK_RESOURCES
from orchestrator.runtime.stacks import is_users_file

SCALARS = frozenset({type(None), bool, int, float, str})
KERAS_OBJECTS = (keras.Layer, keras.Optimizer, keras.Metric)
ABSENT = object()


@dataclass(frozen=True)
class Binding:
    """A global of a module, or an attribute of a class."""

    owner: Any
    name: str

    def get(self) -> Any:
        return (self.owner if isinstance(self.owner, dict) else vars(self.owner)).get(self.name, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


def children_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Binding):
        yield f"{path}:", value.get()
    elif isinstance(value, types.CellType):
        yield f"{path}:", cell_contents(value)
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", each) for key, each in value.items() if type(each) not in SCALARS)
    elif isinstance(value, list | tuple | collections.deque):
        yield from (
            (f"{path}[{index}]", each) for index, each in enumerate(value) if type(each) not in SCALARS
        )
    elif isinstance(value, types.MethodType):
        yield from [(f"{path}.__self__", value.__self__), (f"{path}.__func__", value.__func__)]
    elif isinstance(value, functools.partial):
        yield from children_of(path, [value.func, value.args, value.keywords])
    elif isinstance(value, types.FunctionType):
        yield from _used_by(path, value)
    elif isinstance(value, type):
        for name in vars(value) if is_users_class(value) else ():
            if not name.startswith("__") or isinstance(vars(value)[name], types.FunctionType):
                yield f"{value.__qualname__}.{name}", Binding(value, name)
    elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
        yield f"{path}.state", value.state
    elif isinstance(value, KERAS_OBJECTS):
        yield from children_of(f"{path}.variables", list(value.variables))
    elif (attributes := attributes_of(value)) is not None:
        yield from ((f"{path}.{name}", each) for name, each in attributes.items())
        yield from ((f"class {kind.__qualname__}", kind) for kind in type(value).__mro__)


def _used_by(path: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure, the defaults and the globals of one of the user's functions."""
    if not is_users_file(function.__code__.co_filename):
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((f"{path}.{name}", cell) for name, cell in cells)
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
    """None for an object whose attributes are its library's own business."""
    if isinstance(value, KERAS_OBJECTS):
        return {name: each for name, each in vars(value).items() if name[0] != "_" and type(each) in SCALARS}
    kinds = keras.callbacks.Callback | keras.utils.PyDataset | types.SimpleNamespace | argparse.Namespace
    if hasattr(value, "__dict__") and (isinstance(value, kinds) or is_users_class(type(value))):
        ignored = [names for kind, names in CALLBACK_RESOURCES.items() if isinstance(value, kind)]
        return {
            name: each for name, each in vars(value).items() if not any(name in names for names in ignored)
        }
    return None


def is_users_class(kind: Any) -> bool:
    module = sys.modules.get(getattr(kind, "__module__", ""))
    is_in_notebook = getattr(module, "__name__", "") == "__main__" and not hasattr(module, "__file__")
    return isinstance(kind, type) and (
        is_in_notebook or is_users_file(getattr(module, "__file__", None) or "<>")
    )


def is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_users_file(vars(value).get("__file__") or "<>")


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT
