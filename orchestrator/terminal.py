"""Messages for people. They go to standard error, which leaves standard output to results."""

import shutil
import sys
from collections.abc import Sequence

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
    return f"{amount:,} {one if amount == 1 else several or one + 's'}"


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join([*items[:most], "..."] if len(items) > most else items)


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
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
