"""Python's private names, and a patch of `atexit`."""

import atexit
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from orchestrator.compat.patches import Patches


def current_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread, by its id.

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


def before_each_exit_handler(patches: Patches, notice: Callable[[str], None]) -> None:
    """Call `notice` with the file of the code that is registering an exit handler."""

    def register(original: Callable, /, *arguments: Any, **named: Any) -> Any:
        notice(sys._getframe(2).f_code.co_filename)  # the frame in between is that of the patch
        return original(*arguments, **named)

    patches.intercept(atexit, "register", register)
