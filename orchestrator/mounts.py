"""What a folder's file system can do, and a place on this machine for what it cannot hold."""

import contextlib
import errno
import functools
import hashlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UserError

_UNSUPPORTED = {errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.ENOLCK}


@dataclass(frozen=True)
class Abilities:
    hard_links: bool = True
    symbolic_links: bool = True
    locks: bool = True  # among this machine's processes

    @property
    def is_drive(self) -> bool:
        """Whether it behaves like mounted cloud storage, which may also lose the last writes."""
        return not (self.hard_links and self.locks)


@functools.cache
def abilities(folder: Path) -> Abilities:
    """Try each ability in the folder, or in its nearest parent that exists."""
    place = _place_to_probe(folder)
    try:
        with tempfile.TemporaryDirectory(".unfinished", ".probe-", place, ignore_cleanup_errors=True) as name:
            file = Path(name, "file")
            file.touch()
            return Abilities(
                hard_links=_can_link(os.link, file, "hard"),
                symbolic_links=_can_link(os.symlink, file, "symbolic"),
                locks=_can_lock(file),
            )
    except OSError:
        return Abilities()  # the first real write says what is wrong with the folder


def lock_folder(folder: Path) -> Path:
    """Return where the locks for a folder are kept: in it, unless its file system's locks do not work."""
    if abilities(folder).locks:
        return folder
    return stand_in(folder, "locks")


def link_folder(folder: Path) -> Path:
    """Return the folder, or one on this machine's own disk if it cannot hold symbolic links."""
    if abilities(folder).symbolic_links:
        return folder
    return stand_in(folder, "links")


def stand_in(folder: Path, purpose: str) -> Path:
    """Return a folder on this machine's own disk that is the same for all of the user's processes."""
    root = machine_folder()
    root.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and root.lstat().st_uid != os.getuid():
        raise UserError(f"{root} belongs to another user, and is needed to work in {folder}.\nRemove it.")
    return root / purpose / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]


def machine_folder() -> Path:
    host = socket.gethostname()
    if hasattr(os, "getuid"):
        # Not TMPDIR: two processes that differ in it must still meet at one lock.
        return Path("/tmp", f"orchestrator-{os.getuid()}-{host}").resolve()
    return Path(tempfile.gettempdir(), f"orchestrator-{host}")


def _place_to_probe(folder: Path) -> Path:
    nearest = next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    # Our own folder is better, since a trial may be listing the user's.
    ours = nearest / ".orchestrator"
    if os.path.isdir(ours) and ours.stat().st_dev == nearest.stat().st_dev:
        return ours
    return nearest


def _can_link(link: Callable[[Path, Path], None], file: Path, name: str) -> bool:
    try:
        link(file, file.with_name(name))
    except OSError as error:
        return error.errno not in _UNSUPPORTED
    return True


def _can_lock(file: Path) -> bool:
    """Return whether a lock can be taken, and keeps a second one out."""
    if sys.platform == "win32":
        return True
    try:
        import fcntl
    except ImportError:
        return True
    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    with file.open("r+b") as first, file.open("r+b") as second:
        try:
            fcntl.lockf(first, exclusive)  # the kind that SQLite takes
            fcntl.lockf(first, fcntl.LOCK_UN)
            fcntl.flock(first, exclusive)
        except OSError as error:
            return error.errno not in _UNSUPPORTED
        with contextlib.suppress(OSError):
            fcntl.flock(second, exclusive)
            return False
    return True
