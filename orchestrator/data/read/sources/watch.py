"""What a user's function reads: seen through Python's audit events, and inferred from its source code."""

import ast
import functools
import os
import sys
import sysconfig
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.config.user_code import import_object, parsed, user_module, user_modules
from orchestrator.runtime.devices.import_hook import quiet_imports

# After one of these, rows may come from where no file shows it.
_UNSEEN = {
    "socket.connect": "the network",
    "sqlite3.connect": "a database",
    "subprocess.Popen": "another program",
    "os.system": "another program",
}
_NO_DATA_FOLDERS = (sysconfig.get_path("stdlib"), "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/")
_RAM_DISK = "/dev/shm/"
_METADATA = str(Path(sysconfig.get_path("stdlib"), "importlib", "metadata"))
_NO_DATA_WORDS = ("site-packages", "dist-packages", "__pycache__")
# These open files through Python, where it can be seen. Any other library may do so in native code.
_OPEN_IN_PYTHON = {"numpy", "PIL", "yaml", "tqdm", "pyarrow", *sys.stdlib_module_names}
_OPEN_IN_PYTHON -= {"ctypes", "dbm", "shelve", "multiprocessing", "concurrent", "importlib"}
_ARROW_READERS = {
    *("parquet", "csv", "json", "feather", "orc", "dataset", "fs", "ipc", "flight"),
    *("memory_map", "OSFile", "input_stream"),
}


@dataclass
class Seen:
    """What a function was seen to do.

    Attributes:
        read: Files and listed folders, by absolute path.
        unseen: Other ways in which it may have got rows.
    """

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
    before = sys.modules.get(name)
    now = Seen()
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
    if is_a_librarys_own_business():
        return
    seen = _watchers[-1]
    if event in _UNSEEN:
        seen.unseen.add(_UNSEEN[event])
    elif not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        if not may_be_data(path):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            seen.written.add(path)
        else:
            seen.read.add(path)


def may_be_data(path: str) -> bool:
    """Return whether an absolute path is neither code nor a file of the system."""
    return not path.endswith((".py", ".pyc")) and not _is_installed(path)


def is_a_librarys_own_business() -> bool:
    """Return whether the calling audit hook runs for finding a module, or importing an installed one."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename.startswith(("<frozen importlib", _METADATA)):
            return True
        frame = frame.f_back
    is_imported = frame and frame.f_back and frame.f_back.f_code.co_filename.startswith("<frozen importlib")
    return bool(is_imported) and _is_installed(frame.f_code.co_filename)


def _is_installed(path: str) -> bool:
    """Return whether a path belongs to the system, to Python or to an installed package."""
    is_the_systems = path.startswith(_NO_DATA_FOLDERS) and not path.startswith(_RAM_DISK)
    return is_the_systems or any(word in path for word in _NO_DATA_WORDS)


@dataclass(frozen=True)
class Reach:
    """What a function's code can get at.

    Attributes:
        native: The libraries that may read files unseen.
        texts: The strings in the code.
    """

    native: list[str]
    texts: list[str]


def reach_of(function: str) -> Reach:
    """Follow names through the user's modules, so that a model or a hook in the same file does not count."""
    modules = user_modules([function])
    if not modules:
        return Reach([function.partition(".")[0]], [])
    statements: dict[str, list[ast.AST]] = defaultdict(list)
    imported: dict[str, set[str]] = defaultdict(set)
    for tree in map(parsed, modules.values()):
        for statement in tree.body:
            for name in _bound_by(statement):
                statements[name].append(statement)
        for name, origin in _imports(tree):
            imported[name].add(origin)
    names = set[str]()
    texts = set[str]()
    origins = set[str]()
    pending = ["", "*", *function.split(".")]
    while pending:
        if (name := pending.pop()) in names:
            continue
        names.add(name)
        pending += [origin.rpartition(".")[2] for origin in imported[name]]
        for node in (node for statement in statements[name] for node in ast.walk(statement)):
            if isinstance(node, ast.Name):
                pending.append(node.id)
                origins |= imported[node.id]
            elif isinstance(node, ast.Attribute):
                pending.append(node.attr)
                if isinstance(node.value, ast.Name):
                    origins |= {f"{origin}.{node.attr}" for origin in imported[node.value.id]}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
    own = {"", *(relative.removesuffix(".py").partition("/")[0] for relative in modules)}
    libraries = {origin.partition(".")[0] for origin in origins | imported["*"] if _is_native(origin)}
    return Reach(sorted(name for name in libraries - own if not user_module(name)), sorted(texts))


def _is_native(origin: str) -> bool:
    top, *rest = origin.split(".")
    return top not in _OPEN_IN_PYTHON or (top == "pyarrow" and bool(_ARROW_READERS & set(rest[:1])))


def _bound_by(statement: ast.stmt) -> list[str]:
    """Return the names that a statement binds. The empty name stands for one that may affect anything."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        nodes = (node for target in statement.targets for node in ast.walk(target))
        return [node.id for node in nodes if isinstance(node, ast.Name)]
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return []
    return [""]


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the dotted name that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], alias.name
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                yield alias.asname or alias.name, f"{module}.{alias.name}"
