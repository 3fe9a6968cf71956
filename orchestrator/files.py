"""Files that are whole or absent after a crash, and that carry their format's version."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import refuse_newer_format
from orchestrator.mounts import link_folder

UNFINISHED_SUFFIX = ".unfinished"


def workspace() -> Path:
    """Return where this working folder keeps its run folders, sweeps and caches."""
    return Path.cwd() / ".orchestrator"


def views_folder() -> Path:
    """Return where scripts' trials and reruns have their views of the working folder, by sweep or rerun."""
    return link_folder(workspace()) / "trials"


def remove_tree(folder: Path) -> None:
    """Remove all that can be removed of a folder, also where a script has made a part of it read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(path := os.path.join(parent, name)):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def unfinished_name(path: Path) -> Path:
    """Return a unique sibling of `path` to write to before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED_SUFFIX}")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to. That file takes the place of `path` once the block has ended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = unfinished_name(path)
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    if isinstance(content, str):
        content = content.encode()
    with whole_file(path) as unfinished, unfinished.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def link_or_copy(source: Path, path: Path) -> None:
    """Put `source` at `path` as a hard link where the disk allows. Neither may then be changed in place."""
    with whole_file(path) as unfinished:
        try:
            os.link(source, unfinished)
        except OSError:
            shutil.copyfile(source, unfinished)


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block has filled it."""
    unfinished = unfinished_name(path)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        shutil.rmtree(path, ignore_errors=True)
        unfinished.replace(path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def remove_unfinished(folder: Path) -> None:
    """Remove what killed writers left below `folder`. The caller must be its only writer."""
    for path in list(folder.rglob(f".*{UNFINISHED_SUFFIX}")):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut. Windows cannot open a folder, and needs no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # some mounts cannot
                raise
        finally:
            os.close(descriptor)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": version, **content}, ensure_ascii=False, indent=1))


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes())
    refuse_newer_format(path, content.pop("format"), version)
    return content
