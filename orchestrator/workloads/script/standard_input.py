"""Give a script that is started anew the standard input that its abandoned start has already read."""

import contextlib
import io
import os
import stat
import struct
import sys
import tempfile
from typing import IO, Any

from orchestrator.compat.patches import permanent

_HANDED_OVER = "ORCHESTRATOR_INPUT_DESCRIPTOR"


class StandardInput:
    """A file is wound back. What the script takes from a pipe through `sys.stdin` is kept and given again."""

    def __init__(self) -> None:
        self._position = _position()
        self._waiting_bytes = _waiting_bytes()
        self._copy: IO[bytes] | None = None
        self._has_opened_a_pipe = False
        if descriptor := os.environ.pop(_HANDED_OVER, None):
            self._copy = os.fdopen(int(descriptor), "r+b", buffering=0)
            _read_through(self._copy)

    def keep(self) -> None:
        """Call this before a start that may be abandoned."""
        permanent.listen(["open"], self._note_open)
        if self._copy is None and _is_pipe(0):
            self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            _read_through(self._copy)

    def hand_over(self) -> dict[str, str] | None:
        """Prepare for the next process, and return its variables. Return None if some input is lost."""
        kept_bytes = 0
        if self._copy:
            kept_bytes = self._copy.seek(0, os.SEEK_END)
        # A child process or native code has read it, past our copy.
        is_drained = kept_bytes + _waiting_bytes() < self._waiting_bytes
        if self._has_opened_a_pipe or is_drained or (kept_bytes and os.name != "posix"):
            return None
        if self._position is not None:
            os.lseek(0, self._position, os.SEEK_SET)
        if not (self._copy and kept_bytes):
            return {}
        self._copy.seek(0)
        os.set_inheritable(self._copy.fileno(), True)
        return {_HANDED_OVER: str(self._copy.fileno())}

    def _note_open(self, _event: str, arguments: tuple) -> None:
        """Note `open(0)`, `/dev/stdin`, a named pipe, and a shell's `<(command)`."""
        file, _, flags = arguments
        is_other_descriptor = isinstance(file, int) and file != 0
        if not (is_other_descriptor or flags & os.O_WRONLY) and _is_pipe(file):
            self._has_opened_a_pipe = True


class _CopiedPipe(io.RawIOBase):
    """Gives what `copy` holds from its position on, and then the pipe's bytes, which it adds to `copy`."""

    name = "<stdin>"

    def __init__(self, copy: IO[bytes]) -> None:
        self._copy = copy

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        content = self._copy.read(len(buffer))
        if not content:
            content = os.read(0, len(buffer))
            self._copy.write(content)
        buffer[: len(content)] = content
        return len(content)


def _read_through(copy: IO[bytes]) -> None:
    buffered = io.BufferedReader(_CopiedPipe(copy))
    newline = "\n" if os.name == "posix" else None  # as Python opens its own
    sys.stdin = io.TextIOWrapper(buffered, sys.stdin.encoding, sys.stdin.errors, newline)


def _is_pipe(file: Any) -> bool:
    try:
        mode = os.stat(file).st_mode
    except (OSError, TypeError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _position() -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(0).st_mode):
            return os.lseek(0, 0, os.SEEK_CUR)
    return None


def _waiting_bytes() -> int:
    if os.name != "posix" or not _is_pipe(0):
        return 0
    import fcntl
    import termios

    return int(struct.unpack("i", fcntl.ioctl(0, termios.FIONREAD, bytes(4)))[0])
