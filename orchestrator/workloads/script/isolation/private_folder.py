"""Move a trial's process into its view of the working folder, and keep the script's writes there."""

import contextlib
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock, Timeout

from orchestrator.compat.hidden_links import hide_links, intercept_paths
from orchestrator.compat.model_patches import before_each_save
from orchestrator.compat.native_files import before_h5py_opens
from orchestrator.compat.patches import permanent
from orchestrator.errors import RunFailed, UserError
from orchestrator.terminal import listed
from orchestrator.workloads.script.isolation import write_guard
from orchestrator.workloads.script.isolation.folder_view import Access, FolderView

# Folders are real from the start, up to this many links in all, since programs such as `find` skip links.
_MOST_LINKS = 3000
# A larger database is taken for a data set. SQLite opens it read-only, and says so at a write.
_LARGEST_COPIED_DATABASE = 256_000_000
_LARGEST_DATABASE_COPIED_AT_START = 16_000_000
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_CACHES_AT_HOME = (".keras", ".cache", ".config", ".local", ".nv", ".triton")
_CACHE_VARIABLES = ("KERAS_HOME", "XDG_CACHE_HOME", "HF_HOME", "CUDA_CACHE_PATH")
# For each audit event: what it does, and the positions of the path and of the folder that it is relative to.
_EVENTS: dict[str, list[tuple[Access, int, int | None]]] = {
    "os.mkdir": [(Access.CREATE, 0, 2)],
    "os.symlink": [(Access.CREATE, 1, 2)],
    "os.link": [(Access.UNLINK, 0, 2), (Access.CREATE, 1, 3)],
    "os.remove": [(Access.UNLINK, 0, 1)],
    "os.rmdir": [(Access.MOVE, 0, 1)],
    "os.rename": [(Access.MOVE, 0, 2), (Access.MOVE, 1, 3)],
    "os.truncate": [(Access.EDIT, 0, None)],
    "os.chmod": [(Access.EDIT, 0, 2)],
    "os.utime": [(Access.EDIT, 0, 3)],
    "os.chdir": [(Access.ENTER, 0, None)],
}


def view_of_working_folder(root: Path, store_paths: Iterable[Path]) -> FolderView:
    """Return the view kept at `root`, in which the store and the libraries' caches are shared."""
    original = Path.cwd()
    paths = [*store_paths, Path(tempfile.gettempdir()), Path("/dev"), Path("/proc"), Path("/sys")]
    paths += [Path(os.path.expanduser("~"), name) for name in _CACHES_AT_HOME]
    paths += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    shared = {path.resolve() for path in paths}
    return FolderView(root.resolve(), original, tuple(path for path in shared if original in path.parents))


class _ThisThread(threading.local):
    is_busy = False  # preparing an access, whose own audit events are none of the script's


class PrivateFolder:
    """A process's use of a view. The trials of a sweep have their views side by side in one folder."""

    def __init__(self, view: FolderView) -> None:
        self._view = view
        self._is_watched = False
        self._locks: dict[str, FileLock] = {}
        self._thread = _ThisThread()

    def enter(self, ask_parent: Callable[[Any], Any], script_text: str) -> None:
        """Make the view this process's working folder, for good. The view must have been created.

        Args:
            ask_parent: Reaches `write_guard.answer` in the process that started this one.
            script_text: The script's code and arguments.

        Raises:
            UserError: The originals cannot be kept safe on this system.
        """
        view = self._view
        self._prepare_small_folders()
        if Path(tempfile.gettempdir()).resolve() == view.original:
            os.environ["TMPDIR"] = tempfile.tempdir = str(view.scratch)
        # Pausing every read is slow, so it is done only for a script that may spell out the folder's path.
        names_folder = re.search(rf"/{re.escape(view.original.name)}(?![\w.-])", script_text) is not None
        self._is_watched = write_guard.have_parent_watch(view, ask_parent, pauses_reads=names_folder)
        if not self._is_watched:
            if not write_guard.forbid_writes(view):
                write_guard.copy_originals(view, script_text)
            before_h5py_opens(permanent, self._before_h5py)
        os.chdir(view.working_folder)
        os.environ["PWD"] = str(view.working_folder)
        permanent.listen(["open"], self._before_open)
        permanent.listen(["sqlite3.connect"], self._before_connect)
        permanent.listen(["shutil.rmtree"], self._before_rmtree)
        if not self._is_watched:
            permanent.listen(_EVENTS, self._before_change)
        hide_links(permanent, str(view.root), view.is_stand_in)
        intercept_paths(permanent, self._resolve_inside, self._change_folder_inside)
        before_each_save(permanent, self._claim)

    def raise_if_refused(self, has_failed: bool) -> None:
        """Fail a script that could not write a file, even if it went on as though it had."""
        names = self._view.refused(is_fatal=True)
        if has_failed and not names:
            names = self._view.refused(is_fatal=False)
        if names:
            raise RunFailed(
                f"The script tried to use {listed(names, 3)} in a way that cannot be private to one trial "
                "or rerun. Your files are unchanged.\n"
                "Use it from Python by a relative path, or move it out of the working folder for all "
                "trials to share."
            ) from None

    def _prepare_small_folders(self) -> None:
        folders = [self._view.working_folder]
        links = 0
        for folder in folders:
            for entry in sorted(folder.iterdir()):
                links += 1
                if entry.suffix in _DATABASE_SUFFIXES:  # for the sake of SQLite in other programs
                    self._copy_database(entry, _LARGEST_DATABASE_COPIED_AT_START)
                is_visible_folder = entry.is_dir() and not entry.name.startswith(".")
                if is_visible_folder and links + _count(entry) < _MOST_LINKS:
                    place = self._view.make_private(entry, Access.ENTER)
                    if place == entry:
                        folders.append(entry)

    def _prepare(self, path: Path, access: Access) -> None:
        """Do what a watching parent does before an access."""
        self._thread.is_busy = True
        try:
            self._view.prepare(path.absolute(), access)
        finally:
            self._thread.is_busy = False

    def _before_change(self, event: str, arguments: tuple) -> None:
        if self._thread.is_busy:
            return
        for access, path, folder in _EVENTS[event]:
            has_descriptor = folder is not None and arguments[folder] not in (None, -1)
            if not has_descriptor and not isinstance(arguments[path], int):
                self._prepare(Path(os.fsdecode(arguments[path])), access)

    def _before_rmtree(self, _event: str, arguments: tuple) -> None:
        """Make the folder private. `rmtree` uses descriptors, which would lead through a link."""
        if not self._thread.is_busy:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(os.fsdecode(arguments[0]), ".orchestrator-absent"))

    def _before_h5py(self, path: Any, mode: str) -> None:
        if mode == "w":
            self._prepare(Path(path), Access.OVERWRITE)
        elif mode != "r":
            self._prepare(Path(path), Access.EDIT)

    def _before_open(self, _event: str, arguments: tuple) -> None:
        name, _, flags = arguments
        if isinstance(name, int) or self._thread.is_busy:
            return
        text = os.fsdecode(name)
        access = Access.of_open(flags or 0)
        if access is None:
            self._view.refuse_outdated(text)
        elif not self._is_watched:
            self._prepare(Path(text), access)

    def _before_connect(self, _event: str, arguments: tuple) -> None:
        database = os.fsdecode(arguments[0])
        if database.startswith("file:"):
            address = urlsplit(database)
            if re.search(r"\b(mode=(ro|memory)|immutable=1)\b", address.query):
                return
            database = unquote(address.path)
        path = Path(os.path.abspath(database))
        if not path.is_relative_to(self._view.root):
            return
        self._copy_database(path, _LARGEST_COPIED_DATABASE)
        if not path.exists() and database not in ("", ":memory:"):
            with contextlib.suppress(OSError):  # SQLite gives its own error
                path.touch()

    def _copy_database(self, path: Path, largest: int) -> None:
        """Copy a database in advance. SQLite follows links by itself, so its writes come too late."""
        if not path.is_file() or not os.access(path, os.R_OK | os.W_OK) or path.stat().st_size > largest:
            return
        for suffix in ("-wal", "-journal", ""):
            part = Path(f"{path}{suffix}")
            if not part.exists():
                continue
            if self._is_watched:
                # A change of mode to the same mode has the parent copy it. Closing a descriptor would
                # release the locks that SQLite holds on the file.
                with contextlib.suppress(PermissionError):
                    part.chmod(part.stat().st_mode)
            else:
                self._prepare(part, Access.EDIT)

    def _resolve_inside(self, realpath: Callable, filename: Any, **options: Any) -> Any:
        """Keep `Path.resolve` from following one of the user's links out of the view."""
        real = realpath(filename, **options)
        root = self._view.root
        if isinstance(real, bytes) or Path(real).is_relative_to(root):
            return real
        place = self._view.inside(Path(real))
        is_in_view = Path(os.path.abspath(filename)).is_relative_to(root)
        if is_in_view and place.exists() == os.path.exists(real):
            return str(place)
        return real

    def _change_folder_inside(self, chdir: Callable, path: Any) -> None:
        """Keep in the view a script that changes to the working folder by its absolute path."""
        if not isinstance(path, int) and os.path.isabs(path):
            folder = Path(os.path.realpath(os.fsdecode(path)))
            if self._view.is_original(folder):
                path = self._view.inside(folder)
        chdir(path)

    def _claim(self, path: str) -> None:
        """Give a file outside the view to one trial at a time, or each might read back another's model."""
        view = self._view
        if path in self._locks:
            return
        if "://" not in path:
            place = Path(os.path.abspath(path))
            if place.is_relative_to(view.root) or view.is_original(place):
                return
        name = hashlib.sha256(path.encode()).hexdigest()[:16]
        lock = FileLock(view.root.with_name("claims") / name, thread_local=False)
        try:
            lock.acquire(blocking=False)
            self._locks[path] = lock
        except Timeout:
            raise UserError(
                f"Another trial is saving its model to {path} too.\n"
                "Save under a relative path, which each trial has to itself, or pass search.parallel=1."
            ) from None


def _count(folder: Path) -> int:
    try:
        with os.scandir(folder) as entries:
            return sum(1 for _ in zip(entries, range(_MOST_LINKS), strict=False))
    except OSError:
        return _MOST_LINKS
