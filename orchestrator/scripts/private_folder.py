"""A trial's own view of the file system: it reads what the script would read, and keeps what it writes.

The view has the working folder's whole path below its root, and links for everything else at each level, so
`data/rows.csv` and `../rows.csv` are found. Just before a write, the links on its path are replaced.
So are the links to folders in a folder that is listed, because `os.walk` and `rglob` would pass them by.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wrapt
from filelock import FileLock, Timeout

from orchestrator.errors import UserError

_OURS = {".orchestrator", "mlruns", "__pycache__"}
# Folders become real, up to this many links in all, so that native code too writes its new files here.
_MOST_LINKS = 3000
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_APPEND
# Audit events, with the places of their path and of the folder that it is relative to.
_CHANGES = {"os.mkdir": [(0, 2)], "os.remove": [(0, 1)], "os.rmdir": [(0, 1)], "os.rename": [(0, 2), (1, 3)]}


class PrivateFolder:
    """`root` holds the view. `claims` is shared by the trials of a sweep."""

    def __init__(self, root: Path, claims: Path) -> None:
        self._root, self._claims = root.absolute(), claims.absolute()
        self.working_folder = self.inside(Path.cwd())
        self._originals: dict[Path, int] = {}  # the times of the files that links lead to
        self._locks: dict[str, FileLock] = {}
        self._thread = threading.local()

    def inside(self, path: Path) -> Path:
        return self._root.joinpath(*Path(os.path.abspath(path)).parts[1:])

    def enter(self) -> None:
        """Make the view this process's working folder, for good. A resumed trial keeps its files."""
        if not self._root.exists():
            unfinished = self._root.with_suffix(".new")
            shutil.rmtree(unfinished, ignore_errors=True)
            _link_entries(Path(Path.cwd().anchor), unfinished)
            unfinished.rename(self._root)
        self.own(self.working_folder / "file")
        folders, links = [self.working_folder], 0
        for folder in folders:
            for entry in sorted(folder.iterdir()):
                links += 1
                if entry.is_symlink() and entry.is_file():
                    self._originals[entry.resolve()] = entry.stat().st_mtime_ns
                elif (
                    entry.is_dir() and not entry.name.startswith(".") and links + _count(entry) < _MOST_LINKS
                ):
                    self.own(entry / "file")
                    folders.append(entry)
        os.chdir(self.working_folder)
        sys.addaudithook(self._audit)
        wrapt.wrap_function_wrapper(os.path, "realpath", self._resolve_inside)
        wrapt.register_post_import_hook(self._watch_h5py, "h5py")
        wrapt.register_post_import_hook(self._watch_keras, "keras")

    def own(self, path: str | os.PathLike[str], keeps_content: bool = False) -> None:
        """Replace the links that a write to `path` would pass through."""
        place = Path(os.path.abspath(path))
        if self._is_busy or not place.is_relative_to(self._root):
            return
        with self._changing():
            for part in reversed([place, *place.parents][: len(place.relative_to(self._root).parts)]):
                if part.is_symlink():
                    _replace_link(part, keeps_content)

    def changed_originals(self) -> list[Path]:
        """Files outside the view that have changed since it was entered."""
        return [
            file
            for file, time in self._originals.items()
            if file.exists() and file.stat().st_mtime_ns != time and not file.name.startswith("mlflow.db")
        ]

    def written(self) -> list[tuple[Path, Path]]:
        """The trial's own files, each with a relative path to keep it under."""
        files = []
        with self._changing():
            for parent, folders, names in os.walk(self._root):
                folders[:] = [name for name in folders if name not in _OURS]
                files += [Path(parent, name) for name in names if not Path(parent, name).is_symlink()]
        return [
            (file, file.relative_to(self.working_folder))
            if file.is_relative_to(self.working_folder)
            else (file, "elsewhere" / file.relative_to(self._root))
            for file in files
        ]

    @property
    def _is_busy(self) -> bool:
        return getattr(self._thread, "is_busy", False)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """One thread or forked worker at a time, and unseen by our own hooks."""
        lock = os.open(self._root, os.O_RDONLY)
        self._thread.is_busy = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            self._thread.is_busy = False
            fcntl.flock(lock, fcntl.LOCK_UN)  # a worker that was forked meanwhile has the descriptor too
            os.close(lock)

    def _show_subfolders(self, path: str) -> None:
        if self._is_busy or not Path(os.path.abspath(path)).is_relative_to(self._root):
            return
        with self._changing(), contextlib.suppress(OSError):  # the listing itself reports those
            if Path(path).resolve().is_relative_to(self._root.resolve()):
                for entry in list(os.scandir(path)):
                    if entry.is_symlink() and entry.is_dir() and self._is_ours(Path(entry)):
                        _replace_link(Path(entry), keeps_content=False)

    def _is_ours(self, link: Path) -> bool:
        """A link that the user or the script has made stays one."""
        original = link.readlink()
        return original.is_absolute() and original.name == link.name and not original.is_symlink()

    def _resolve_inside(self, realpath: Any, _instance: None, arguments: tuple, named: dict) -> Any:
        """`Path.resolve` would otherwise follow a link out of the view, and a write would too."""
        real = realpath(*arguments, **named)
        if self._is_busy or not arguments or isinstance(real, bytes) or Path(real).is_relative_to(self._root):
            return real
        place = self.inside(Path(real))
        is_in_view = Path(os.path.abspath(arguments[0])).is_relative_to(self._root)
        return str(place) if is_in_view and place.exists() == os.path.exists(real) else real

    def _audit(self, event: str, arguments: tuple) -> None:
        if (
            event == "open"
            and isinstance(arguments[0], str | bytes | os.PathLike)
            and (arguments[2] or 0) & _WRITE_FLAGS
        ):
            self.own(os.fsdecode(arguments[0]), keeps_content=not arguments[2] & os.O_TRUNC)
        elif event == "os.scandir" and not isinstance(arguments[0], int):
            self._show_subfolders(os.fsdecode(arguments[0] or "."))
        elif event in ("shutil.rmtree", "os.chdir") and not isinstance(arguments[0], int):
            self.own(os.path.join(os.fsdecode(arguments[0]), "file"))
        for path, folder in _CHANGES.get(event, ()):
            if arguments[folder] in (None, -1):  # only its folder changes: the entry itself may stay a link
                self.own(
                    os.path.join(os.path.dirname(os.path.abspath(os.fsdecode(arguments[path]))), ".none")
                )

    def _watch_h5py(self, h5py: Any) -> None:
        def opening(original: Any, _file: Any, arguments: tuple, named: dict) -> Any:
            name, mode = (*arguments, named.get("name"))[0], (*arguments[1:], named.get("mode", "r"))[0]
            if isinstance(name, str | os.PathLike) and mode != "r":
                self.own(name, keeps_content=mode != "w")
            return original(*arguments, **named)

        wrapt.wrap_function_wrapper(h5py.File, "__init__", opening)

    def _watch_keras(self, keras: Any) -> None:
        def saving(original: Any, _model: Any, arguments: tuple, named: dict) -> Any:
            self._claim(str((*arguments, named.get("filepath"))[0]))
            return original(*arguments, **named)

        for method in ("save", "save_weights"):
            wrapt.wrap_function_wrapper(keras.Model, method, saving)

    def _claim(self, path: str) -> None:
        """A file outside the view belongs to one trial at a time, or each might read back another's model."""
        if path in self._locks or (
            "://" not in path and Path(os.path.abspath(path)).is_relative_to(self._root)
        ):
            return
        lock = FileLock(self._claims / hashlib.sha256(path.encode()).hexdigest()[:16], thread_local=False)
        try:
            lock.acquire(blocking=False)
            self._locks[path] = lock
        except Timeout:
            raise UserError(
                f"Another trial is saving its model to {path} too.\n"
                "Save under a relative path, which each trial has to itself, or pass search.parallel=1."
            ) from None


def _replace_link(link: Path, keeps_content: bool) -> None:
    """The replacement is made first, since other threads may be reading through the link."""
    original, new = link.resolve(), link.with_name(f".{os.getpid()}.new")
    if original.is_dir():
        _link_entries(original, new)
    elif keeps_content and original.exists():
        shutil.copyfile(original, new)
    link.unlink()
    if new.exists():
        new.rename(link)


def _link_entries(original: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    try:
        names = os.listdir(original)
    except PermissionError:  # a parent that may be passed through, but not listed
        names = [part.name for part in (Path.cwd(), *Path.cwd().parents) if part.parent == original]
    for name in set(names) - _OURS:
        (folder / name).symlink_to(original / name)


def _count(folder: Path) -> int:
    try:
        with os.scandir(folder) as entries:
            return sum(1 for _ in zip(entries, range(_MOST_LINKS), strict=False))
    except OSError:
        return _MOST_LINKS
