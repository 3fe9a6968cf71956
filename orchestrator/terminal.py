"""Messages for people. They go to standard error, which leaves standard output to results."""

import errno
import io
import math
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from orchestrator.redaction import redact


def note(message: str) -> None:
    # One write a line, so that lines from parallel trials do not interleave.
    sys.stderr.write(f"{redact(message)}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    note(f"warning: {message}")


def is_interactive() -> bool:
    return sys.stderr.isatty()


def terminal_width() -> int:
    return max(shutil.get_terminal_size((80, 24)).columns, 40)


def count(amount: int, one: str, several: str | None = None) -> str:
    if amount == 1:
        return f"{amount:,} {one}"
    return f"{amount:,} {several or one + 's'}"


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    if len(items) > most:
        items = [*items[:most], "..."]
    return separator.join(items)


def score_text(value: float, mean: float | None = None) -> str:
    """Format a loss or a score, wherever one is shown. A spread gets the digits of its `mean`."""
    size = abs(value if mean is None else mean)
    if size and not 1e-3 <= size < 1e7:
        return f"{value:.2e}"
    decimals = max(3 - math.floor(math.log10(max(size, 0.1))), 0)
    return f"{value:.{decimals}f}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    if seconds < 172_800:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:.0f} days"


def byte_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def use_utf8() -> None:
    """Make the standard streams carry Korean under any locale."""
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
            file = _ClosableOutput(stream.fileno(), "w", closefd=False)
            buffering = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
            binary = file if stream.write_through else io.BufferedWriter(file)
            setattr(sys, name, io.TextIOWrapper(binary, stream.encoding, stream.errors, **buffering))


def discard_output(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


class _ClosableOutput(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # EIO is a terminal that has hung up
                raise
            discard_output(self.fileno())
            return len(content)
