"""What some Python objects have changed since a given moment, as JSON values and arrays, and back again.

This is how a callback's attributes, and the lists and globals that it appends to, get into a checkpoint
without a pickle. Every mutable object that can be reached at the start gets a path, such as
`callbacks[0].losses`. A script that runs again has the same paths, so they can be filled in place.
"""

import collections
import contextlib
import copy
import functools
import pathlib
import random
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.engine.digests import digest_of
from orchestrator.engine.python_state.library_objects import (
    generator_state,
    is_written_file,
    moves_unseen,
    outline,
    set_generator_state,
)
from orchestrator.engine.python_state.object_graph import (
    ABSENT,
    SCALARS,
    Binding,
    attributes_of,
    cell_contents,
    children_of,
    is_users_class,
    walk,
)
from orchestrator.engine.python_state.secrets import StateSecrets, with_causes
from orchestrator.engine.python_state.small_tables import fill_table, is_small_table, table_from, table_parts

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
# A larger array is compared by a sample, and no copy of it is kept.
_LARGE_BYTES = 16 << 20


class _Unstorable(Exception):
    """A value that only a pickle could hold."""


class PythonState:
    """Watches `roots` and all that they lead to, but for the objects in `skipped`.

    Args:
        stores_unchanged_attributes: Whether an object that has changed is stored whole. Without that, its
            other attributes keep the values that the code of the resumed run gives them.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        skipped: Collection[Any] = (),
        stores_unchanged_attributes: bool = True,
    ) -> None:
        self._stores_unchanged_attributes = stores_unchanged_attributes
        watched = dict(walk(roots.items(), _objects_in, skipped))
        self._objects = {f"skipped[{index}]": each for index, each in enumerate(skipped)} | watched
        self._paths = {id(each): path for path, each in self._objects.items()}
        self._moving = [path for path, each in watched.items() if moves_unseen(each)]
        self._digests = {}
        self._first = {}
        for path in watched:
            content = self._content(path)
            self._digests[path] = digest_of(content, _LARGE_BYTES)
            if not _is_large(content):
                self._first[path] = copy.deepcopy(content)
        self._secrets = StateSecrets(self._first)

    def changes(self) -> dict[str, Any]:
        """Return copies of what has changed by path, as `contents`, and what they lack, as `lost`."""
        contents = {}
        for path, digest in self._digests.items():
            content = self._content(path)
            if digest_of(content, _LARGE_BYTES) != digest:
                contents[path] = copy.deepcopy(self._to_store(path, content))
        contents = self._secrets.left_out(contents)
        return {"contents": contents, "lost": self._moving + _gaps_by_path(contents)}

    def restore(self, changes: Mapping[str, Any]) -> list[str]:
        """Put back what `changes` gave, and return the paths that could not be restored."""
        stored = self._secrets.put_back(changes["contents"])
        lost = [*changes["lost"], *_gaps_by_path(stored)]
        undone = {path: self._first.get(path) for path in self.changes()["contents"] if path not in stored}
        for path, content in (undone | stored).items():
            try:
                self._fill(self._objects[path], content)
            except (KeyError, AttributeError, TypeError, ValueError, _Unstorable):
                lost.append(path)
        return with_causes(list(dict.fromkeys(lost)), stored)

    def _to_store(self, path: str, content: list[Any]) -> list[Any]:
        if self._stores_unchanged_attributes or content[0] != "attributes":
            return content
        first = self._first[path][1]
        changed = {}
        for name, encoded in content[1].items():
            if name not in first or digest_of(encoded) != digest_of(first[name]):
                changed[name] = encoded
        return ["attributes", changed]

    def _content(self, path: str) -> list[Any]:
        value = self._objects[path]
        if isinstance(value, Binding):
            return ["value", self._encoded(value.get())]
        if isinstance(value, types.CellType):
            return ["value", self._encoded(cell_contents(value))]
        if isinstance(value, tf.Variable | keras.Variable):
            return ["variable", self._encoded(np.asarray(value.numpy()))]
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return ["generator", self._encoded(generator_state(value))]
        if isinstance(value, list | set | collections.deque | dict | np.ndarray) or is_small_table(value):
            return ["items", self._encoded_anew(value)]
        if (attributes := attributes_of(value)) is not None:
            return ["attributes", {name: self._encoded(each) for name, each in attributes.items()}]
        if is_written_file(value):
            if not value.closed:
                value.flush()
            return ["file", self._encoded(pathlib.Path(value.name).read_bytes())]
        return ["opaque", outline(value)]

    def _fill(self, target: Any, content: Any) -> None:
        kind, stored = content
        if kind == "attributes":
            whole = {name: encoded for name, encoded in stored.items() if not list(_gaps(encoded))}
            vars(target).update({name: self._decoded(encoded) for name, encoded in whole.items()})
            return
        if kind == "opaque":
            raise _Unstorable
        value = self._decoded(stored)
        if isinstance(target, Binding) and value is not ABSENT:
            target.set(value)
        elif isinstance(target, types.CellType) and value is not ABSENT:
            target.cell_contents = value
        elif kind == "variable":
            target.assign(value)
        elif kind == "file":
            target.seek(0)
            target.truncate()
            getattr(target, "buffer", target).write(value)
        elif kind == "generator":
            set_generator_state(target, value)
        elif isinstance(target, np.ndarray):
            target[...] = value
        elif kind == "items" and stored[0] == "table":
            fill_table(target, value)
        elif kind == "items":
            target.clear()
            add_all = getattr(target, "extend", None) or target.update
            add_all(value)

    def _encoded(self, value: Any) -> Any:
        """Return a scalar as it is, and anything else as a list that starts with its kind."""
        if type(value) in SCALARS:
            return value
        if value is ABSENT:
            return ["absent"]
        if id(value) in self._paths:
            return ["same", self._paths[id(value)]]
        try:
            return self._encoded_anew(value)
        except RecursionError:
            return ["lost"]

    def _encoded_anew(self, value: Any) -> list[Any]:
        if isinstance(value, np.ndarray) and value.dtype.kind in "OV" and value.dtype.name != "bfloat16":
            return ["objects", list(value.shape), [self._encoded(each) for each in value.ravel().tolist()]]
        if tf.is_symbolic_tensor(value):
            return ["lost"]
        if isinstance(value, tf.Tensor):
            return ["tensor", self._encoded_anew(np.asarray(value))]
        if isinstance(value, np.ndarray):
            return ["array", np.asarray(value)]
        if isinstance(value, np.generic):
            return ["scalar", np.asarray(value)]
        if isinstance(value, dict):
            return ["dict", [[self._encoded(key), self._encoded(each)] for key, each in value.items()]]
        for sequence, kind_of_sequence in _SEQUENCES.items():
            if isinstance(value, kind_of_sequence) and not hasattr(value, "_fields"):
                # A long list of numbers is common, and a call for each would be slow.
                return [sequence, [each if type(each) in SCALARS else self._encoded(each) for each in value]]
        if is_small_table(value):
            return ["table", [self._encoded_anew(table_parts(value))]]
        if isinstance(value, bytes):
            return ["bytes", np.frombuffer(value, np.uint8)]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        if name := _name_of(value):
            return ["named", name]
        if is_users_class(type(value)) and (name := _name_of(type(value))) and hasattr(value, "__dict__"):
            return ["instance", name, self._encoded_anew(vars(value))]
        return ["lost"]

    def _decoded(self, encoded: Any) -> Any:
        match encoded:
            case ["same", path]:
                return self._objects[path]
            case ["absent"]:
                return ABSENT
            case ["array", array]:
                return np.array(array)
            case ["scalar", array]:
                return array[()]
            case ["tensor", array]:
                return tf.convert_to_tensor(self._decoded(array))
            case ["objects", shape, items]:
                return np.fromiter(map(self._decoded, items), object, len(items)).reshape(shape)
            case ["table", [parts]]:
                return table_from(self._decoded(parts))
            case ["bytes", array]:
                return array.tobytes()
            case ["path", text]:
                return pathlib.Path(text)
            case ["dict", pairs]:
                return {self._decoded(key): self._decoded(each) for key, each in pairs}
            case ["named", name]:
                return _named(name)
            case ["instance", name, attributes] if is_users_class(_named(name)):
                instance = object.__new__(_named(name))
                vars(instance).update(self._decoded(attributes))
                return instance
            case [name, items] if name in _SEQUENCES:
                return _SEQUENCES[name](map(self._decoded, items))
            case list():
                raise _Unstorable
        return encoded


def _objects_in(path: str, value: Any) -> list[tuple[str, Any]]:
    """Return the children that can change in place. A scalar is stored with the object that holds it."""
    return [(where, each) for where, each in children_of(path, value) if type(each) not in SCALARS]


def _gaps_by_path(contents: Mapping[str, Any]) -> list[str]:
    return [f"{path}{where}" for path, content in contents.items() for where in _gaps(content)]


def _gaps(encoded: Any) -> Iterator[str]:
    """Yield where encoded contents lack something: `.attribute`, or an empty text for the object itself."""
    match encoded:
        case ["lost"] | ["opaque", _]:
            yield ""
        case ["attributes", dict(attributes)]:
            yield from (f".{name}" for name, each in attributes.items() if list(_gaps(each)))
        case list():
            yield from ("" for each in encoded if type(each) is list and list(_gaps(each)))


def _name_of(value: Any) -> str | None:
    """Return the name of a module, a function or a class, if it can be found again by that name."""
    if isinstance(value, types.ModuleType):
        return f"{value.__name__}:"
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '?')}"
    with contextlib.suppress(KeyError, AttributeError):
        if isinstance(value, type | types.FunctionType) and _named(name) is value:
            return name
    return None


def _named(name: str) -> Any:
    """Look a name up among the modules that are imported already: a checkpoint must not run any code."""
    module, _, qualified = name.partition(":")
    return functools.reduce(getattr, filter(None, qualified.split(".")), sys.modules[module])


def _is_large(content: list[Any]) -> bool:
    match content:
        case [_, [*_, np.ndarray() as array]]:
            return array.nbytes > _LARGE_BYTES
    return False
