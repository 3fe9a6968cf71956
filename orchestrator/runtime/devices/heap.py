"""Hand freed memory back to the system. glibc keeps it for the thread that freed it."""

import contextlib
import ctypes


def trim_heap() -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
