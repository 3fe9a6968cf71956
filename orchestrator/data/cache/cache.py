"""The folder of prepared stores: their keys, their locks, their room on the disk, and why one is rebuilt."""

import dataclasses
import errno
import hashlib
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.config.checks import INCIDENTAL
from orchestrator.config.data import DataSettings
from orchestrator.errors import RunFailed, UserError, is_disk_full
from orchestrator.files import read_versioned, workspace
from orchestrator.mounts import lock_folder
from orchestrator.terminal import byte_size, note

FORMAT = 1
MANIFEST = "store.json"
KEY_LENGTH = 24
_KEY = re.compile("[0-9a-f]" * KEY_LENGTH)
# These act on batches, after the store.
_LATER_SETTINGS = ("negatives", "hard_negatives", "batch_transform")
_LATER_MODULES = ("batches.py", "negatives.py", "hard_negatives.py")
_RECIPE_PARTS = {
    "data": "the data",
    "names": "the names of the files",
    "tokenizer": "the file at data.tokenizer",
    "preset": "the pretrained model",
    "user_code": "your code",
    "reads": "the files at data.reads",
    "code": "orchestrator's own code",
    "given": "the preprocessing that the run brings",
}
_ADVICE = "Point data.cache_dir at a larger disk, or see what can go with: python -m orchestrator clean"


@dataclass(frozen=True)
class Entry:
    """A store. One whose build has not finished has no fingerprint."""

    folder: Path
    bytes: int
    fingerprint: str | None
    in_use: bool


def cache_folder(cache_dir: str | Path | None) -> Path:
    if cache_dir:
        return Path(os.path.expanduser(cache_dir)).absolute()
    return workspace() / "cache"


def entries(cache_dir: str | Path | None = None) -> list[Entry]:
    listed = []
    for folder in _stores(cache_folder(cache_dir)):
        with suppress(FileNotFoundError):
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            in_use = is_held(build_lock(folder)) or _has_readers(folder)
            fingerprint = (manifest(folder) or {}).get("fingerprint")
            listed.append(Entry(folder, size, fingerprint, in_use))
    return listed


def remove(entry: Entry) -> bool:
    """Remove a store. Return False, with nothing removed, if a process has come to use it."""
    try:
        with FileLock(build_lock(entry.folder), timeout=0):
            if _has_readers(entry.folder):
                return False
            discard(entry.folder)
    except Timeout:
        return False
    return True


def discard(folder: Path) -> None:
    # The manifest goes first: without it, what is left is never taken for a store.
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def build_lock(folder: Path) -> Path:
    return lock_folder(folder.parent) / "locks" / f"{folder.name}.lock"


def mark_in_use(folder: Path, reader: object) -> None:
    """Protect the store while `reader` lives. A cache that cannot be written to cannot be cleaned either."""
    path = build_lock(folder).with_suffix(f".{uuid.uuid4().hex}.reader")
    lock = FileLock(path, thread_local=False)
    with suppress(OSError):
        lock.acquire()
        weakref.finalize(reader, _release, lock, path)


def manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return read_versioned(folder / MANIFEST, FORMAT)
    except (FileNotFoundError, NotADirectoryError, ValueError, UserError):
        return None


def settings_that_count(settings: DataSettings) -> dict[str, Any]:
    return {
        field.name: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if not field.metadata.get(INCIDENTAL) and field.name not in _LATER_SETTINGS
    }


@cache
def own_code_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if path.name not in _LATER_MODULES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def what_changed(recipe: dict[str, Any], cache_dir: Path) -> str:
    """Say how this recipe differs from the nearest stored one for the same source. Empty if there is none."""
    differences: list[list[str]] = []
    for folder in sorted(_stores(cache_dir), key=_modified, reverse=True):
        old = (manifest(folder) or {}).get("recipe")
        if old and (old["label"] == recipe["label"] or old["data"] == recipe["data"]):
            changes = [
                f"data.{key} ({old['settings'].get(key)} -> {value})"
                for key, value in recipe["settings"].items()
                if key != "fold" and old["settings"].get(key, value) != value
            ]
            parts = [part for part in _RECIPE_PARTS if old.get(part) != recipe[part]]
            changes += [_RECIPE_PARTS[part] for part in parts if part != "names" or "data" not in parts]
            differences.append(changes)
    nearest: list[str] = min(differences, key=len, default=[])
    return ", ".join(nearest)


def _stores(cache_dir: Path) -> list[Path]:
    """Return only the folders that we named, as `data.cache_dir` may hold the user's own files too."""
    if not cache_dir.is_dir():
        return []
    return sorted(path for path in cache_dir.iterdir() if _KEY.fullmatch(path.name) and path.is_dir())


def _modified(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except FileNotFoundError:
        return 0


def _has_readers(folder: Path) -> bool:
    for path in build_lock(folder).parent.glob(f"{folder.name}.*.reader"):
        if is_held(path):
            return True
        path.unlink(missing_ok=True)
    return False


def _release(lock: FileLock, path: Path) -> None:
    with suppress(OSError):
        lock.release()
        path.unlink(missing_ok=True)


def holding(path: Path, waiting_message: str) -> AbstractContextManager[object]:
    """Take the lock at `path`, for a `with` block that releases it."""
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        note(waiting_message)
    return lock.acquire()


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def require_room(folder: Path, size: float, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise UserError(
            f"{what} needs about {byte_size(size)}, and {folder} has {byte_size(free)} free.\n{_ADVICE}"
        )


@contextmanager
def explaining_failures(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise RunFailed(
                f"The disk that holds {cache_dir} is full.\n{_ADVICE}\n"
                "The same command then continues from the pieces that are finished."
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR) and error.filename:
            path = Path(error.filename)
            fix = "Check its permissions."
            if path.is_relative_to(cache_dir) or cache_dir.is_relative_to(path):
                fix = "Point data.cache_dir at a folder that you can write to."
            raise UserError(f"Cannot use {error.filename}: {error.strerror}.\n{fix}") from None
        raise
