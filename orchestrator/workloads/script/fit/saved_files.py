"""The files that callbacks save during a call of `fit`, which the script may read once the call has ended."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

from orchestrator.files import write_atomically

_PLACEHOLDER = re.compile(r"\{.*?\}")
_SHORTEST_PART = 4


class SavedFiles:
    """Puts saved models back as they were at a checkpoint, since a later call may write over them.

    A folder that is named after the time has another name at each start. The callbacks hold that name among
    their texts, so the text that has changed tells where each file belongs now.

    Args:
        written: Returns the files that the run has written while it trained.
    """

    def __init__(self, model: keras.Model, written: Callable[[], list[Path]]) -> None:
        self._model = model
        self._written = written
        self._parts: dict[str, str] = {}  # the callbacks' texts, cut at their placeholders
        self._last_saves: dict[str, str] = {}  # the last path of each series of saves

    def use_texts(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            for number, part in enumerate(_PLACEHOLDER.split(text)):
                if len(part) >= _SHORTEST_PART:
                    self._parts[f"{name} {number}"] = os.path.normpath(part)

    @contextlib.contextmanager
    def noting_saves(self) -> Iterator[None]:
        def noting(method: str) -> Any:
            save = getattr(type(self._model), method)

            def save_and_note(model: keras.Model, filepath: Any, *arguments: Any, **named: Any) -> Any:
                if model is self._model and isinstance(filepath, str | os.PathLike):
                    self._note(os.path.normpath(filepath))
                return save(model, filepath, *arguments, **named)

            return mock.patch.object(type(self._model), method, save_and_note)

        with noting("save"), noting("save_weights"):
            yield

    def state(self) -> dict[str, Any]:
        saves = [path for path in self._last_saves.values() if os.path.isfile(path)]
        paths = "\n".join(map(str, [*saves, *self._written()]))
        return {
            "saved": {path: [path, None, np.fromfile(path, np.uint8)] for path in saves},
            "path_parts": {
                name: part for name, part in self._parts.items() if part in paths or _is_placed(part)
            },
        }

    def with_present_paths(self, stored: Any, state: Mapping[str, Any]) -> Any:
        """Return the callbacks' stored values with the names that their folders have at this start."""
        renames = self._renames(state)

        def renamed(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: renamed(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(renamed, value))
            return _renamed(value, renames) if isinstance(value, str) else value

        return renamed(stored) if renames else stored

    def restore(self, state: Mapping[str, Any], writers: list[Any]) -> None:
        """`writers` are the callbacks. A stored file that names one goes where that callback saves now."""
        renames = self._renames(state)
        for file in self._written() if renames else []:
            moved = Path(_renamed(str(file), renames))
            if file.is_file() and not moved.exists():
                moved.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, moved)
        for old_path, writer, content in state["saved"].values():
            path = _renamed(old_path, renames) if writer is None else os.fspath(writers[writer].filepath)
            self._note(path)
            if not (os.path.isfile(path) and np.array_equal(np.fromfile(path, np.uint8), content)):
                write_atomically(Path(path), content.tobytes())

    def _renames(self, state: Mapping[str, Any]) -> dict[str, str]:
        pairs = ((old, self._parts.get(name, old)) for name, old in state["path_parts"].items())
        return {old: new for old, new in pairs if old != new}

    def _note(self, path: str) -> None:
        """Saves are one series if they come from the same texts, and differ only in their numbers."""
        sources = [name for name, part in self._parts.items() if part in path]
        self._last_saves[repr([sources, re.sub(r"\d+", "", path)])] = path


def _is_placed(text: str) -> bool:
    """Whether the text is the path of a folder, or of something in a folder that exists."""
    folder = os.path.dirname(text)
    return os.path.isdir(text) or (folder != os.sep and os.path.isdir(folder))


def _renamed(path: str, renames: Mapping[str, str]) -> str:
    if not renames:
        return path
    longest_first = sorted(renames, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda match: renames[match[0]], path)
