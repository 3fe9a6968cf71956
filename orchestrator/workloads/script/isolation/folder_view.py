"""A trial's own view of the file system: it reads what the script would read, and keeps what it writes.

The view has the working folder's whole path below its root, and links for everything else at each level, so
`data/rows.csv` and `../rows.csv` are found. Just before a write, the links on its path are replaced.
"""

import contextlib
import ctypes
import enum
import errno
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.files import unfinished_name

LEFT_OUT = {".orchestrator", "mlruns", "__pycache__"}
O_PATH = getattr(os, "O_PATH", 0)
_MOST_LINKS_FOLLOWED = 40
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Access(enum.Enum):
    """What is about to be done with a path."""

    OVERWRITE = enum.auto()  # its content is dropped
    EDIT = enum.auto()  # its content or its attributes change
    READ_WRITE = enum.auto()  # it is opened for both, which SQLite does even to read
    CREATE = enum.auto()  # it must not exist yet
    UNLINK = enum.auto()  # it loses its name, or gets a second one
    MOVE = enum.auto()  # it is renamed, replaced, or removed as a folder
    ENTER = enum.auto()  # it becomes the current folder
    READ = enum.auto()  # it is opened only to be read

    @classmethod
    def of_open(cls, flags: int) -> "Access | None":
        """Return what opening a file with these flags does to it, or None if that only reads."""
        if flags & O_PATH:  # `cp` and `mv` open a folder in this way, to write in it
            if flags & os.O_DIRECTORY:
                return cls.ENTER
            return None
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return cls.CREATE
        if flags & os.O_TRUNC:
            return cls.OVERWRITE
        if flags & os.O_RDWR and not flags & os.O_APPEND:
            return cls.READ_WRITE
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return cls.EDIT
        return None


_FOLLOW_LAST_LINK = {Access.OVERWRITE, Access.EDIT, Access.READ_WRITE, Access.ENTER}


@dataclass(frozen=True)
class FolderView:
    """The rules of one view. Its state is all on the disk, so that several processes can apply them.

    Attributes:
        root: The folder that holds the view. Like the other paths, it is absolute and has no links in it.
        original: The user's working folder.
        shared: The places in the working folder that all trials write to, such as the store.
    """

    root: Path
    original: Path
    shared: tuple[Path, ...] = ()

    @property
    def working_folder(self) -> Path:
        return self.inside(self.original)

    @property
    def scratch(self) -> Path:
        """The folder for what is of no use once the trial's process has ended."""
        return self.root.with_suffix(".scratch")

    def inside(self, path: Path) -> Path:
        """Return the place in the view that stands for a path outside it."""
        return self.root.joinpath(*Path(os.path.abspath(path)).parts[1:])

    def outside(self, place: Path) -> Path:
        """Return the path that a place in the view stands for."""
        return Path(self.original.anchor, place.relative_to(self.root))

    def create(self) -> None:
        """Make the view, unless a killed trial has left it."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        if not self.root.exists():
            unfinished = self.scratch / "root"
            self._link_entries(Path(self.original.anchor), unfinished)
            unfinished.rename(self.root)
        self.make_private(self.working_folder, Access.ENTER)

    def prepare(self, path: Path, access: Access) -> None:
        """Make an access to an absolute path harmless.

        Raises:
            OSError: The access would change an original, or read an outdated one. It is then on record.
        """
        if access is Access.READ:
            self.refuse_outdated(os.fspath(path))
            return
        if access is Access.CREATE and os.path.lexists(path):
            return
        place = self.make_private(path, access)
        if self._would_harm(place, access):
            raise self.refuse(place, is_fatal=access is not Access.READ_WRITE or not place.exists())

    def refuse_outdated(self, name: str) -> None:
        """Refuse to read an original that the trial has written anew, which it would take for its own."""
        if not name.startswith(str(self.original)) or name.endswith(".py"):
            return
        path = Path(os.path.normpath(name))
        if self.is_original(path) and self.is_written(self.inside(path)):
            raise self.refuse(path)

    def make_private(self, path: Path, access: Access) -> Path:
        """Replace the view's links on an absolute path. Returns the place that the access will reach."""
        # Each write of a trial waits for this, and text is many times quicker to work with than a `Path`.
        place = os.sep
        names = list(path.parts[1:])
        links_followed = 0
        while names:
            name = names.pop(0)
            if name == "..":
                place = os.path.dirname(place)
                continue
            entry = os.path.join(place, name)
            if entry == "/proc":  # its links mean something else to each process
                return Path(entry)
            target = _link_target(entry)
            is_followed = bool(names) or access in _FOLLOW_LAST_LINK
            if target is not None and self._must_replace(Path(entry), target, is_followed, access):
                self._replace_link(Path(entry), keeps_content=access is not Access.OVERWRITE or bool(names))
                target = None
            if target is None or not is_followed:
                place = entry
                continue
            links_followed += 1
            if links_followed > _MOST_LINKS_FOLLOWED:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
            if target.is_absolute():
                place = os.sep
                target = target.relative_to(target.anchor)
            names[:0] = target.parts
        return Path(place)

    def is_original(self, place: Path) -> bool:
        """Return whether a path without links is in the working folder, and one that no trial may change."""
        if not _is_within(place, self.original) or _is_within(place, self.root.parent):
            return False
        return not self.is_shared(place) and "__pycache__" not in place.parts

    def is_shared(self, place: Path) -> bool:
        return any(_is_within(place, shared) for shared in self.shared)

    def is_stand_in(self, path: str) -> bool:
        """Return whether a path is a link that only the view has, and not the user's or the script's."""
        target = _link_target(path)
        if target is None or not target.is_absolute() or target.name != os.path.basename(path):
            return False
        return not _is_within(target, self.root) and _link_target(target) is None

    def refuse(self, place: Path, is_fatal: bool = True) -> OSError:
        """Record a refusal, since the script may ignore the error that this returns."""
        with self._refusals(is_fatal).open("ab") as file:
            file.write(os.fsencode(place) + b"\0")
        return OSError(errno.EROFS, "A trial or a rerun cannot change the original", str(place))

    def refused(self, is_fatal: bool) -> list[str]:
        """Return the refused paths. A refusal is not fatal if the file can still be opened to read it."""
        try:
            names = self._refusals(is_fatal).read_bytes().split(b"\0")[:-1]
        except FileNotFoundError:
            return []
        return [os.fsdecode(name) for name in dict.fromkeys(names)]

    def is_written(self, place: Path) -> bool:
        """Return whether a place in the view is the trial's own file, and more than an untouched copy."""
        if _link_target(place) is not None or not place.is_file():
            return False
        own = place.stat()
        try:
            original = self.outside(place).stat()
        except OSError:
            return True
        return (own.st_size, own.st_mtime_ns) != (original.st_size, original.st_mtime_ns)

    def written(self) -> list[tuple[Path, Path]]:
        """Return the trial's own files, each with a relative path to keep it under."""
        files = []
        folders = [self.root]
        for folder in folders:
            for name in sorted(set(os.listdir(folder)) - LEFT_OUT):
                place = folder / name
                if _link_target(place) is not None:
                    continue
                if place.is_dir():
                    folders.append(place)
                elif self.is_written(place):
                    files.append((place, self._name_among_outputs(place)))
        return files

    def _name_among_outputs(self, place: Path) -> Path:
        if place.is_relative_to(self.working_folder):
            return place.relative_to(self.working_folder)
        return "elsewhere" / place.relative_to(self.root)

    def _refusals(self, is_fatal: bool) -> Path:
        if is_fatal:
            return self.scratch / "refused"
        return self.scratch / "opened-read-only"

    def _would_harm(self, place: Path, access: Access) -> bool:
        if access is Access.MOVE and _is_within(self.original, place):
            return True
        if access is Access.ENTER or not self.is_original(place):
            return False
        if access is Access.CREATE and any(_is_within(shared, place) for shared in self.shared):
            return False
        # The system gives its usual error for what is not there.
        if access is Access.UNLINK:
            return os.path.lexists(place)
        if place.exists():
            return place.is_file() or place.is_dir()
        return place.parent.is_dir()

    def _must_replace(self, link: Path, target: Path, is_followed: bool, access: Access) -> bool:
        leads_out = target.is_absolute() and not _is_within(target, self.root)
        if not (leads_out and _is_within(link, self.root)):
            return False
        if not is_followed:
            return access is Access.MOVE and link.is_dir() and self.is_stand_in(str(link))
        if link.is_file():
            return access is not Access.ENTER and not self.is_shared(_behind(link))
        return link.is_dir() or not link.exists()  # a pipe or a device is used as it is

    def _replace_link(self, link: Path, keeps_content: bool) -> None:
        """Make a link's replacement and then swap it in, since other threads may be reading through it."""
        with self._locked(), self._unfinished() as new:
            if _link_target(link) is None:
                return
            original = _behind(link)
            if original.is_dir():
                self._link_entries(original, new)
                _put_folder_over_link(new, link)
            elif not original.exists():
                link.unlink()
            else:
                if keeps_content:
                    shutil.copy2(original, new)
                else:
                    new.touch()
                    shutil.copymode(original, new)
                new.replace(link)

    def _link_entries(self, original: Path, folder: Path) -> None:
        folder.mkdir()
        try:
            names = os.listdir(original)
        except PermissionError:  # a parent that may be passed through, but not listed
            names = [part.name for part in (self.original, *self.original.parents) if part.parent == original]
        for name in set(names) - LEFT_OUT:
            target = os.path.join(original, name)
            # A link from one place in the working folder to another must show what the trial writes there.
            if os.path.islink(target) and self._is_shown(real := Path(os.path.realpath(target))):
                target = str(self.inside(real))
            os.symlink(target, os.path.join(folder, name))

    def _is_shown(self, place: Path) -> bool:
        return self.is_original(place) and not LEFT_OUT & set(place.relative_to(self.original).parts)

    @contextlib.contextmanager
    def _unfinished(self) -> Iterator[Path]:
        """Yield a name to build under. What a full disk has cut short does not stay to fill it."""
        path = unfinished_name(self.scratch / "entry")
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Let one thread or process at a time change the view."""
        import fcntl  # Windows has none

        lock = os.open(self.scratch / "lock", os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a worker that was forked meanwhile has the descriptor too
            os.close(lock)


def _is_within(path: Path, folder: Path) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _link_target(path: Path | str) -> Path | None:
    try:
        return Path(os.readlink(path))
    except OSError:
        return None


def _behind(link: Path) -> Path:
    return Path(os.path.realpath(os.readlink(link)))


def _put_folder_over_link(folder: Path, link: Path) -> None:
    """Swap the two in one step where the system can, so that a reader never finds the name missing."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(_AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(link), _RENAME_EXCHANGE) == 0:
        folder.unlink()
        return
    link.unlink()
    folder.rename(link)
