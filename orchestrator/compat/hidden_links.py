"""Make Python take some symbolic links for what they lead to, so that `os.walk` and `tarfile` follow them."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import wrapt


def hide_links(folder: str, is_hidden: Callable[[str], bool]) -> None:
    """Hide the links below `folder` for whose path `is_hidden` is true, for the rest of this process.

    Calls with a descriptor still see them. `shutil.rmtree` makes those, and so removes only the links.
    """

    def below_folder(path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        absolute = os.path.abspath(os.fsdecode(path))
        return absolute if absolute.startswith(folder + os.sep) else None

    def hides(arguments: tuple, named: dict) -> bool:
        path = below_folder(arguments[0]) if arguments and named.get("dir_fd") is None else None
        return path is not None and is_hidden(path)

    def lstat(original: Any, _instance: None, arguments: tuple, named: dict) -> os.stat_result:
        if hides(arguments, named):
            return os.stat(arguments[0])
        return original(*arguments, **named)

    def stat(original: Any, _instance: None, arguments: tuple, named: dict) -> os.stat_result:
        if not named.get("follow_symlinks", True) and hides(arguments, named):
            return original(arguments[0])
        return original(*arguments, **named)

    def scandir(original: Any, _instance: None, arguments: tuple, named: dict) -> Any:
        entries = original(*arguments, **named)
        path = arguments[0] if arguments else named.get("path")
        if below_folder("." if path is None else path) is None:
            return entries
        return _Listing(entries, is_hidden)

    wrapt.wrap_function_wrapper(os, "lstat", lstat)
    wrapt.wrap_function_wrapper(os, "stat", stat)
    wrapt.wrap_function_wrapper(os, "scandir", scandir)


class _Listing(Iterator[Any]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Any, is_hidden: Callable[[str], bool]) -> None:
        self._entries = entries
        self._is_hidden = is_hidden

    def __next__(self) -> Any:
        entry = next(self._entries)
        if entry.is_symlink():
            return _Link(entry, self._is_hidden)
        return entry

    def __enter__(self) -> Self:
        return self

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
        return not self._self_is_hidden(os.path.abspath(os.fsdecode(self.path)))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.__wrapped__.is_dir(follow_symlinks=follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.__wrapped__.is_file(follow_symlinks=follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self.__wrapped__.stat(follow_symlinks=follow_symlinks or not self.is_symlink())
