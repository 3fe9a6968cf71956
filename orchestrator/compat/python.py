"""Python's private names."""

import gc
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, by its id.

    Python makes the frames while it holds the lock on its list of threads, and in 3.11 that can start a
    collection. Freeing a `threading.local`, which every TensorFlow graph has, takes the same lock. The
    process would wait for ever, and handle no signal.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
