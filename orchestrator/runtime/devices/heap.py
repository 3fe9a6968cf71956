"""Hand freed memory back to the system. glibc keeps it for the thread that freed it."""

import contextlib
import ctypes


def trim_heap() -> None:
    """Does nothing with another C library."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
