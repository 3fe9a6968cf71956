"""Standard streams that carry Korean under any locale, and that training can outlive."""

import errno
import io
import os
import sys
from typing import Any


def use_utf8() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not (os.name == "nt" and stream.isatty()):
            keeps_locale = stream.isatty() and stream.encoding.lower() not in ("ascii", "ansi_x3.4-1968")
            stream.reconfigure(encoding=stream.encoding if keeps_locale else "utf-8", errors="replace")


def outlive_readers() -> None:
    """Discard what is printed once its pipe or terminal has closed, also by the user's own code."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and os.name == "posix":
            stream.flush()
            file = _Output(stream.fileno(), "w", closefd=False)
            buffering = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
            binary = file if stream.write_through else io.BufferedWriter(file)
            setattr(sys, name, io.TextIOWrapper(binary, stream.encoding, stream.errors, **buffering))


def discard(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


class _Output(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # EIO is a terminal that has hung up
                raise
            discard(self.fileno())
            return len(content)
