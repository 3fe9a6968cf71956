"""Keep secrets out of the Python state that a checkpoint holds.

A script that runs again makes its objects anew, with its secrets in them. So a checkpoint only says where
each secret was at the start, and the one that is there now takes its place. The same goes for each
attribute whose text has not changed since the start, which may be a secret that no rule tells.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.credentials import detection
from orchestrator.credentials.read_files import secrets_in

_LOST = ["withheld", ["lost"]]  # a gap whose cause is a secret
_LONGEST_KEY = 40
_MOST_KEYS = 20  # more random texts than this are the ids of records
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
    "withheld",
    "file",
)
_REFERENCES = ("secret", "environment", "read", "joined")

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
        self._random_texts = _random_texts(first)
        self._look_around()

    def left_out(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Return the contents with a reference for each secret, or a gap for one that will not be found."""
        self._look_around()
        cleaned = {}
        for path, content in contents.items():
            if content[0] == "file":
                cleaned[path] = ["file", ["bytes", _without_known_secrets(content[1][1])]]
            else:
                changed = self._without_unchanged_texts(path, content)
                cleaned[path] = _mapped(changed, path, _last_name(path), self._reference)
        return cleaned

    def put_back(self, contents: Mapping[str, Any]) -> dict[str, Any]:
        """Return the contents with today's secrets, also in place of those that an earlier release stored."""
        return {path: _mapped(each, path, _last_name(path), self._live) for path, each in contents.items()}

    def _look_around(self) -> None:
        """Take in the secrets that the process has met by now."""
        self._masked = detection.masker()
        self._variables = detection.environment_secrets()
        self._from_files = detection.from_files()

    def _without_unchanged_texts(self, path: str, content: list[Any]) -> list[Any]:
        if content[0] != "attributes" or path not in self._first:
            return content
        first = self._first[path][1]
        attributes = dict(content[1])
        for name, encoded in content[1].items():
            if isinstance(encoded, str) and encoded == first.get(name):
                attributes[name] = ["secret", f"{path}.{name}"]
        return ["attributes", attributes]

    def _holds_secret(self, name: str, text: str) -> bool:
        return self._masked(name, text) != text or any(each in text for each in self._random_texts)

    def _reference(self, place: str, name: str, encoded: Any) -> Any:
        text = _text_of(encoded)
        if text is None or not self._holds_secret(name, text):
            return encoded
        at_start = _text_of(self._at_start.get(place))
        if text == at_start:
            return ["secret", place]
        if source := self._source_of(text):
            return source
        if isinstance(encoded, str) and (joined := self._joined(name, text)):
            return joined
        if at_start in self._variables or at_start in detection.remembered():
            return ["secret", place]  # it has been renewed
        return _LOST

    def _source_of(self, text: str) -> list[Any] | None:
        if text in self._places:
            return ["secret", self._places[text]]
        if text in self._variables:
            return ["environment", self._variables[text]]
        if text in self._from_files:
            return ["read", list(self._from_files[text])]
        return None

    def _joined(self, name: str, text: str) -> list[Any] | None:
        """Return a text that was built from secrets as its plain parts and references."""
        known = (*self._secrets_at_start, *self._variables, *self._from_files)
        within = [each for each in known if each in text and detection.is_distinctive(each)]
        if not within:
            return None
        longest_first = sorted(within, key=len, reverse=True)
        parts: list[Any] = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
        if self._holds_secret(name, detection.HIDDEN.join(parts[::2])):
            return None
        parts[1::2] = map(self._source_of, parts[1::2])
        return ["joined", parts]

    def _live(self, place: str, name: str, encoded: Any) -> Any:
        match encoded:
            case ["secret", first_place]:
                return self._at_start.get(first_place, _LOST)
            case ["environment", variable]:
                return os.environ.get(variable, _LOST)
            case ["read", [file, label]]:
                return secrets_in(Path(file)).get(label, _LOST)
            case ["joined", parts]:
                texts = [self._live_text(each) for each in parts]
                if None in texts:
                    return _LOST
                return "".join(map(str, texts))
        if self._reference(place, name, encoded) == ["secret", place]:
            return self._at_start[place]
        return encoded

    def _live_text(self, part: Any) -> str | None:
        if isinstance(part, str):
            return part
        return _text_of(self._live("", "", part))

    @functools.cached_property
    def _at_start(self) -> dict[str, Any]:
        """Return every text that the objects held at the start, by its place."""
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

    @functools.cached_property
    def _secrets_at_start(self) -> list[str]:
        return [text for text in self._places if text and self._holds_secret("", text)]


def with_causes(lost: list[str], contents: Mapping[str, Any]) -> list[str]:
    """Return the names of what could not be restored, with a remark on those that lack a secret."""
    withheld = set()
    for path, content in contents.items():
        if content[0] == "attributes":
            withheld |= {f"{path}.{name}" for name, each in content[1].items() if _lacks_a_secret(each)}
        elif _lacks_a_secret(content):
            withheld.add(path)
    remarks = {name: f"{name} (which held a secret)" for name in withheld}
    return [remarks.get(name, name) for name in lost]


def _lacks_a_secret(encoded: Any) -> bool:
    match encoded:
        case ["withheld", ["lost"]]:
            return True
        case list():
            return any(map(_lacks_a_secret, encoded))
    return False


def _random_texts(first: Mapping[str, Any]) -> list[str]:
    """Return the attributes and globals that may be keys from a prompt or a vault, under whatever name."""
    values = []
    for content in first.values():
        if content[0] == "attributes":
            values += content[1].values()
        elif content[0] == "value":
            values.append(content[1])
    texts = [each for each in values if isinstance(each, str) and detection.looks_random(each)]
    if len(texts) > _MOST_KEYS:
        return []
    return texts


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
    names = re.findall(r"[^\W\d][\w-]*", path) or [""]
    return names[-1]


def _without_known_secrets(array: np.ndarray) -> np.ndarray:
    """Mask the secrets in a file's content, since a callback's log may quote the script's arguments."""
    content = array.tobytes()
    known = [*detection.remembered(), *detection.environment_secrets()]
    for secret in filter(detection.is_distinctive, known):
        content = content.replace(os.fsencode(secret), detection.HIDDEN.encode())
    return np.frombuffer(content, np.uint8)
