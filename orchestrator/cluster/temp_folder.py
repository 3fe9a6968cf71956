"""The folder for a local Ray's sockets and logs. The next one removes what a killed process has left."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# A Unix socket's path holds about 104 bytes, and Ray adds about 70 to the folder's.
LONGEST_ROOT = 20
_PREFIX, _LOCK, _MARK = "ray", "lock", "private-ray-of-orchestrator"


@contextmanager
def temp_folder() -> Iterator[Path]:
    root = tempfile.gettempdir()
    is_short = len(root) <= LONGEST_ROOT or os.name != "posix"
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root if is_short else "/tmp"))
    try:
        with FileLock(folder / _LOCK):
            # Marked after it is locked, so that a marked folder with a free lock has no owner.
            (folder / _MARK).touch()
            _remove_abandoned(beside=folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(beside: Path) -> None:
    user = beside.stat().st_uid
    for folder in set(beside.parent.glob(f"{_PREFIX}*")) - {beside}:
        with suppress(Timeout, OSError):
            if folder.lstat().st_uid == user and (folder / _MARK).exists():
                with FileLock(folder / _LOCK, timeout=0):
                    pass  # Windows cannot remove a lock that is held
                shutil.rmtree(folder)
