"""Read the kernel's small text files. One that is absent or hidden reads as empty."""

from pathlib import Path


def text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def numbers_in(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which stand for no limit."""
    return [int(word) for word in text_of(path).split() if word.isdigit()]
