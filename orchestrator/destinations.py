"""Write a file or a folder at a path that the user named. What others put there meanwhile is never lost."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.errors import UserError, writing_to
from orchestrator.files import UNFINISHED_SUFFIX

# The pipe closes when this process dies, even by SIGKILL.
_REMOVE_AT_END_OF_INPUT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `folder` once the block has filled it.

    Raises:
        UserError: `folder` holds anything, before the block or after it.
    """
    fix = "Name a new folder, or remove that one."
    with writing_to(folder, "Name another folder."):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(Path.cwd())):
            raise UserError(f"{folder} exists already.\n{fix}")
        target = folder.resolve()
        with _scratch_near(target) as scratch:
            unfinished = scratch / target.name
            unfinished.mkdir()
            yield unfinished
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                # Neither call removes a folder that holds anything.
                with contextlib.suppress(FileNotFoundError):
                    target.rmdir()
                unfinished.rename(target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise
                raise UserError(
                    f"Something else has written to {folder} meanwhile, so it is left as it is.\n{fix}"
                ) from None


@contextlib.contextmanager
def replacing_file(file: Path, fix: str) -> Iterator[Path]:
    """Yield a path with the name of `file`. What the block writes there then takes the place of `file`.

    A link is followed, and a file that is replaced keeps its permissions.

    Raises:
        UserError: `file` cannot be written, or something else has written it during the block.
    """
    with contextlib.ExitStack() as stack:
        with writing_to(file, fix):
            _require_replaceable(file, fix)
            target = file.resolve()
            state = _state_of(target)
            unfinished = stack.enter_context(_scratch_near(target)) / file.name
        yield unfinished
        with writing_to(file, fix):
            if _state_of(target) not in (state, None):
                raise UserError(
                    f"Something else has written {file} meanwhile, so it is left as it is.\n{fix}"
                )
            if target.exists():
                shutil.copymode(target, unfinished)
            target.parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(target)


def _require_replaceable(file: Path, fix: str) -> None:
    if not file.exists():
        return
    if file.is_dir():
        raise UserError(f"Cannot write {file}: it is a folder.\n{fix}")
    if not file.is_file():
        raise UserError(f"Cannot write {file}: it is a pipe or a device.\n{fix}")
    if not os.access(file, os.W_OK):
        raise UserError(f"Cannot write {file}: it is read-only.\n{fix}")


def _state_of(file: Path) -> tuple[int, int, int] | None:
    if not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _scratch_near(target: Path) -> Iterator[Path]:
    """Yield a hidden folder on the disk of `target`, which does not outlive this process."""
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(parent))
    _remove_abandoned(parent)
    scratch = parent / f"{_prefix()}{os.getpid()}-{uuid.uuid4().hex[:8]}{UNFINISHED_SUFFIX}"
    command = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_END_OF_INPUT, str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            remover.kill()


def _remove_abandoned(parent: Path) -> None:
    """Remove what a power cut left, or a kill of the remover too."""
    prefix = _prefix()
    for scratch in parent.glob(f"{prefix}*{UNFINISHED_SUFFIX}"):
        writer = re.match(r"\d+", scratch.name.removeprefix(prefix))
        if writer and not psutil.pid_exists(int(writer[0])):
            shutil.rmtree(scratch, ignore_errors=True)


def _prefix() -> str:
    """Return this machine's own prefix. A process id means nothing on another that shares the disk."""
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    return f".orchestrator-{host}-"
