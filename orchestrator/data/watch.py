"""Sees what a user's function opens while it runs, through Python's audit events."""

import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.config.user_code import import_object
from orchestrator.devices.import_hook import quiet_imports

# After one of these, rows may come from where no file shows it.
_UNSEEN = {
    "socket.connect": "the network",
    "sqlite3.connect": "a database",
    "subprocess.Popen": "another program",
    "os.system": "another program",
}
_NO_DATA_FOLDERS = (sysconfig.get_path("stdlib"), "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/")
_METADATA = str(Path(sysconfig.get_path("stdlib"), "importlib", "metadata"))
_NO_DATA_WORDS = ("site-packages", "dist-packages", "__pycache__")


@dataclass
class Seen:
    """`read` are files and listed folders, by absolute path. `unseen` names other ways of getting rows."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    unseen: set[str] = field(default_factory=set)

    def update(self, other: "Seen") -> None:
        self.read |= other.read
        self.written |= other.written
        self.unseen |= other.unseen


_watchers: list[Seen] = []
# A module may read a file when it is imported or first called, and keep what it read.
_by_module: weakref.WeakKeyDictionary[ModuleType, Seen] = weakref.WeakKeyDictionary()


@contextmanager
def watching(function: str, seen: Seen) -> Iterator[None]:
    """Import `function`, and add to `seen` what is opened meanwhile and within the block, by any thread."""
    _listen()
    name = function.rpartition(".")[0]
    before, now = sys.modules.get(name), Seen()
    _watchers.append(now)
    try:
        with quiet_imports():
            import_object(function)
            if module := sys.modules.get(name):
                if module is before and module not in _by_module:
                    now.unseen.add("a module that was imported earlier")
                now.update(_by_module.get(module, now))
                _by_module[module] = now
            yield
    finally:
        _watchers.pop()
        seen.update(now)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # for good: Python cannot remove one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watchers or (event not in _UNSEEN and event not in ("open", "os.listdir", "os.scandir")):
        return
    if _is_a_librarys_own_business():
        return
    seen = _watchers[-1]
    if event in _UNSEEN:
        seen.unseen.add(_UNSEEN[event])
    elif not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        is_code = path.endswith((".py", ".pyc")) or any(word in path for word in _NO_DATA_WORDS)
        if not is_code and not path.startswith(_NO_DATA_FOLDERS):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
            (seen.written if writes else seen.read).add(path)


def _is_a_librarys_own_business() -> bool:
    """Finding a module, and whatever an installed one does as it is imported."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename.startswith(("<frozen importlib", _METADATA)):
            return True
        frame = frame.f_back
    is_imported = frame and frame.f_globals.get("__name__") != "__main__"
    file = frame.f_code.co_filename if is_imported else ""
    return file.startswith(_NO_DATA_FOLDERS) or any(word in file for word in _NO_DATA_WORDS)
