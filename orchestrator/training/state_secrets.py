"""Keep secrets out of the Python state that a checkpoint holds.

A script that runs again makes its objects anew, with its secrets in them. So a checkpoint only says where
each secret was at the start, and the one that is there now takes its place.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from orchestrator.credentials import detection

_LOST = ["lost"]
_LONGEST_KEY = 40
_WITHOUT_TEXT = (
    "same",
    "named",
    "array",
    "scalar",
    "tensor",
    "variable",
    "generator",
    "opaque",
    "lost",
    "file",
)
_REFERENCES = ("secret", "environment")

# Takes a place, a name, and the encoded text or reference that is held there. Returns its substitute.
Change = Callable[[str, str, Any], Any]


class StateSecrets:
    """Works on contents as `PythonState` encodes them. `first` holds those at the start, by their paths."""

    def __init__(self, first: Mapping[str, Any]) -> None:
        self._first = first
        for path, content in first.items():
            is_sequence = content[0] == "items" and content[1][0] != "dict"  # which may be a whole data set
            if not is_sequence:
                _mapped(content, path, _last_name(path), _remember_if_secret)
        self._masked = detection.masker()

    def left_out(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Return the contents with a reference for each secret, or a gap for one that will not be found."""
        self._masked = detection.masker()
        cleaned = {}
        for path, content in contents.items():
            if content[0] == "file":
                cleaned[path] = ["file", ["bytes", _without_known_secrets(content[1][1])]]
            else:
                cleaned[path] = _mapped(content, path, _last_name(path), self._reference)
        return cleaned

    def put_back(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Return the contents with today's secrets, also in place of those that an earlier release stored."""
        return {path: _mapped(each, path, _last_name(path), self._live) for path, each in contents.items()}

    def _reference(self, place: str, name: str, encoded: Any) -> Any:
        text = _text_of(encoded)
        if text is None or self._masked(name, text) == text:
            return encoded
        at_start = _text_of(self._at_start.get(place))
        if text == at_start:
            return ["secret", place]
        if text in self._places:
            return ["secret", self._places[text]]
        variables = detection.environment_secrets()
        if text in variables:
            return ["environment", variables[text]]
        if at_start in variables or at_start in detection.remembered():
            return ["secret", place]  # it has been renewed
        return _LOST

    def _live(self, place: str, name: str, encoded: Any) -> Any:
        match encoded:
            case ["secret", first_place]:
                return self._at_start.get(first_place, _LOST)
            case ["environment", variable]:
                return os.environ.get(variable, _LOST)
        if self._reference(place, name, encoded) == ["secret", place]:
            return self._at_start[place]
        return encoded

    @functools.cached_property
    def _at_start(self) -> dict[str, Any]:
        """Every text that the objects held at the start, by its place."""
        found = {}

        def collect(place: str, _name: str, encoded: Any) -> Any:
            found[place] = encoded
            return encoded

        for path, content in self._first.items():
            _mapped(content, path, "", collect)
        return found

    @functools.cached_property
    def _places(self) -> dict[str | None, str]:
        return {_text_of(encoded): place for place, encoded in reversed(self._at_start.items())}


def _mapped(encoded: Any, place: str, name: str, change: Change) -> Any:
    """Return a copy of an encoded value, with `change` applied to each text and reference in it."""
    match encoded:
        case str() | ["bytes" | "path", _]:
            return change(place, name, encoded)
        case [kind, _] if kind in _REFERENCES:
            return change(place, name, encoded)
        case [kind, *_] if kind in _WITHOUT_TEXT:
            return encoded
        case ["attributes", dict(attributes)]:
            items = attributes.items()
            return ["attributes", {key: _mapped(each, f"{place}.{key}", key, change) for key, each in items}]
        case ["dict", pairs]:
            return ["dict", [_mapped_pair(pair, place, index, change) for index, pair in enumerate(pairs)]]
        case ["value" | "items" | "instance", *_]:
            return [*encoded[:-1], _mapped(encoded[-1], place, name, change)]
        case [*head, list(items)]:
            return [
                *head,
                [_mapped_item(each, place, index, name, change) for index, each in enumerate(items)],
            ]
    return encoded


def _mapped_item(item: Any, place: str, index: int, name: str, change: Change) -> Any:
    if not isinstance(item, str | list):  # long lists of numbers are common
        return item
    return _mapped(item, f"{place}[{index}]", name, change)


def _mapped_pair(pair: list[Any], place: str, index: int, change: Change) -> list[Any]:
    key, value = pair
    new_key = _mapped(key, f"{place} key {index}", "", change)
    if isinstance(key, str) and len(key) < _LONGEST_KEY and not detection.looks_generated(key):
        return [new_key, _mapped(value, f"{place}[{key!r}]", key, change)]
    return [new_key, _mapped(value, f"{place} value {index}", "", change)]  # a place is stored


def _remember_if_secret(_place: str, name: str, encoded: Any) -> Any:
    if isinstance(encoded, str) and detection.is_named_secret(name, encoded):
        detection.remember([encoded])
    return encoded


def _text_of(encoded: Any) -> str | None:
    match encoded:
        case str():
            return encoded
        case ["path", text]:
            return str(text)
        case ["bytes", array] if array.size < 10_000:
            return str(array.tobytes().decode("latin-1"))
    return None


def _last_name(path: str) -> str:
    """Return `token` for `__main__.token:` and for `settings['token']`."""
    names = re.findall(r"[A-Za-z_][\w-]*", path)
    return names[-1] if names else ""


def _without_known_secrets(array: np.ndarray) -> np.ndarray:
    """A log that a callback writes may quote the script's arguments."""
    content = array.tobytes()
    for secret in filter(
        detection.is_distinctive, (*detection.remembered(), *detection.environment_secrets())
    ):
        content = content.replace(os.fsencode(secret), detection.HIDDEN.encode())
    return np.frombuffer(content, np.uint8)
