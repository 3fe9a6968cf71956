"""Patches of the `os` functions that follow symbolic links, for a folder whose links stand in for files."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import wrapt

from orchestrator.compat.patches import Patches


def intercept_paths(patches: Patches, realpath: Callable, chdir: Callable) -> None:
    """Send `os.path.realpath` and `os.chdir` to these. Each gets the original, and then its arguments."""
    _intercept(patches, os.path, "realpath", realpath)
    _intercept(patches, os, "chdir", chdir)


def _intercept(patches: Patches, module: Any, name: str, interceptor: Callable) -> None:
    """Intercept through a proxy, which `os.supports_dir_fd` and its kin take for the original."""

    def call(original: Callable, _instance: None, arguments: tuple, named: dict) -> Any:
        return interceptor(original, *arguments, **named)

    patches.replace(module, name, wrapt.FunctionWrapper(getattr(module, name), call))


def hide_links(patches: Patches, folder: str, is_hidden: Callable[[str], bool]) -> None:
    """Make `os.walk` and `tarfile` follow the links below `folder` for whose path `is_hidden` is true.

    Calls with a descriptor still see them. `shutil.rmtree` makes those, and so removes only the links.
    """

    def is_below_folder(path: Any) -> bool:
        return isinstance(path, str | bytes | os.PathLike) and _absolute(path).startswith(folder + os.sep)

    def hides(path: Any, options: dict) -> bool:
        return options.get("dir_fd") is None and is_below_folder(path) and is_hidden(_absolute(path))

    def lstat(original: Callable, path: Any, **options: Any) -> os.stat_result:
        if hides(path, options):
            return os.stat(path)
        return original(path, **options)

    def stat(original: Callable, path: Any, **options: Any) -> os.stat_result:
        if not options.get("follow_symlinks", True) and hides(path, options):
            return original(path)
        return original(path, **options)

    def scandir(original: Callable, path: Any = None) -> Any:
        entries = original(path)
        if path is None:
            path = "."
        if is_below_folder(path):
            return _Listing(entries, is_hidden)
        return entries

    _intercept(patches, os, "lstat", lstat)
    _intercept(patches, os, "stat", stat)
    _intercept(patches, os, "scandir", scandir)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


@dataclass(eq=False)
class _Listing(Iterator[Any], AbstractContextManager):
    """What `os.scandir` returns."""

    _entries: Any
    _is_hidden: Callable[[str], bool]

    def __next__(self) -> Any:
        entry = next(self._entries)
        if entry.is_symlink():
            return _Link(entry, self._is_hidden)
        return entry

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Link(wrapt.ObjectProxy):
    """The `os.DirEntry` of a link, which may be a hidden one."""

    def __init__(self, entry: os.DirEntry, is_hidden: Callable[[str], bool]) -> None:
        super().__init__(entry)
        self._self_is_hidden = is_hidden

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return not self._self_is_hidden(_absolute(self.path))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.__wrapped__.is_dir(follow_symlinks=follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.__wrapped__.is_file(follow_symlinks=follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self.__wrapped__.stat(follow_symlinks=follow_symlinks or not self.is_symlink())
