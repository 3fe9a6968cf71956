"""The files that callbacks save during a call of `fit`, which the script may read once the call has ended."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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

    def __init__(self, written: Callable[[], list[Path]]) -> None:
        self._written = written
        self._parts: dict[str, str] = {}  # the callbacks' texts, cut at their placeholders
        self._last_saves: dict[str, str] = {}  # the last path of each series of saves

    def use_texts(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            for number, part in enumerate(_PLACEHOLDER.split(text)):
                if len(part) >= _SHORTEST_PART:
                    self._parts[f"{name} {number}"] = os.path.normpath(part)

    def note(self, path: str) -> None:
        """Note a save. Those that come from the same texts, and differ only in numbers, are one series."""
        sources = [name for name, part in self._parts.items() if part in path]
        self._last_saves[repr([sources, re.sub(r"\d+", "", path)])] = path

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
        if renames := self._renames(state):
            return _renamed(stored, renames)
        return stored

    def restore(self, state: Mapping[str, Any], writers: list[Any]) -> None:
        """Put the files back. One that names a callback among `writers` goes where that saves now."""
        renames = self._renames(state)
        if renames:
            self._copy_to_present_folders(renames)
        for path, writer, content in state["saved"].values():
            # Only an earlier release named a writer. No migration can tell where that saves at this start.
            if writer is not None:
                path = os.fspath(writers[writer].filepath)
            elif renames:
                path = _renamed(path, renames)
            self.note(path)
            if not (os.path.isfile(path) and np.array_equal(np.fromfile(path, np.uint8), content)):
                write_atomically(Path(path), content.tobytes())

    def _copy_to_present_folders(self, renames: Mapping[str, str]) -> None:
        for file in self._written():
            moved = Path(_renamed(str(file), renames))
            if file.is_file() and not moved.exists():
                moved.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, moved)

    def _renames(self, state: Mapping[str, Any]) -> dict[str, str]:
        stored = state["path_parts"].items()
        return {old: self._parts[name] for name, old in stored if self._parts.get(name, old) != old}


def _is_placed(text: str) -> bool:
    """Return whether the text is the path of a folder, or of something in a folder that exists."""
    folder = os.path.dirname(text)
    return os.path.isdir(text) or (folder != os.sep and os.path.isdir(folder))


def _renamed(value: Any, renames: Mapping[str, str]) -> Any:
    """Return a JSON value with the new names in each of its texts. `renames` must not be empty."""
    if isinstance(value, dict):
        return {key: _renamed(each, renames) for key, each in value.items()}
    if isinstance(value, list):
        return [_renamed(each, renames) for each in value]
    if not isinstance(value, str):
        return value
    longest_first = sorted(renames, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda match: renames[match[0]], value)
