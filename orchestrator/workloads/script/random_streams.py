"""What stands in for the system's entropy in a script: one stream for each thread, child process and task.

A stream is named after its parent and the place that started it, so it is the same at every start of a run.
A pool's tasks have streams of their own, because timing decides which worker gets which task.
"""

import functools
import random
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from orchestrator.compat import concurrency
from orchestrator.compat.numpy import replace_entropy, rewind_when_reseeded
from orchestrator.compat.patches import Patches, permanent
from orchestrator.engine.hashing import hashed


@dataclass
class RandomStream:
    """A repeatable source of random bits.

    Attributes:
        children: How many streams each function has started from this one. They are counted apart, so that a
            library's threads, which a resume may never start, do not rename the script's.
    """

    seed: int
    draws: int = 0
    children: dict[str, int] = field(default_factory=dict)

    def draw(self, bits: int) -> int:
        self.draws += 1
        return hashed(self.seed, self.draws, bits=bits)

    def child(self, origin: str) -> "RandomStream":
        self.children[origin] = self.children.get(origin, 0) + 1
        return RandomStream(hashed(self.seed, origin, self.children[origin], bits=128))


class _ThreadState(threading.local):
    task_stream: RandomStream | None = None
    fork_stream: RandomStream | None = None  # for the child that is being forked


_process_stream = RandomStream(0)
_thread_streams: weakref.WeakKeyDictionary[threading.Thread, RandomStream] = weakref.WeakKeyDictionary()
_this_thread = _ThreadState()


def current_stream() -> RandomStream:
    """Return the caller's stream. Threads that read data for the script share that of its process."""
    return _this_thread.task_stream or _thread_streams.get(threading.current_thread(), _process_stream)


def has_running_threads() -> bool:
    """Return whether a thread that the script has started is still running."""
    return any(thread in _thread_streams for thread in threading.enumerate())


def install_streams(patches: Patches, stream: RandomStream) -> None:
    """Make this the stream of the process, from which those of its threads and children derive."""
    _use_stream(stream)
    # For `np.random.default_rng()`, `RandomState()` and `np.random.seed()`.
    replace_entropy(patches, draw_bits)
    rewind_when_reseeded(patches, lambda: _this_thread.task_stream is not None)
    concurrency.before_each_thread(patches, _give_thread_a_stream)
    concurrency.wrap_each_task(patches, _new_task_wrapper)
    concurrency.call_in_each_spawned_child(patches, _setup_of_spawned_child)
    concurrency.around_each_fork(patches, _before_fork, _start_forked_child)


def draw_bits(bits: int = 31) -> int:
    """Return random bits in place of the system's entropy."""
    return current_stream().draw(bits)


def _use_stream(stream: RandomStream) -> None:
    global _process_stream
    _process_stream = stream
    _this_thread.task_stream = None
    _thread_streams.clear()


def _origin(kind: str) -> str:
    """Name the function that is starting a thread, a child or a task, and what it has called to do so.

    An executor starts as many workers as timing asks for, so those are counted apart from all else.
    """
    called = ""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_hook = module == __name__ or module.startswith(("orchestrator.compat.", "wrapt"))
        if not is_hook and module.partition(".")[0] not in sys.stdlib_module_names:
            return f"{module}:{frame.f_code.co_qualname} {kind} {called}"
        if not is_hook:
            called = module
        frame = frame.f_back
    return kind


def _is_ours(origin: str) -> bool:
    return origin.startswith("orchestrator.")


def _give_thread_a_stream(thread: threading.Thread) -> None:
    origin = _origin("thread")
    if not _is_ours(origin):
        _thread_streams[thread] = current_stream().child(origin)


def _new_task_wrapper() -> Callable[[Callable, int], Callable]:
    origin = _origin("task")
    if _is_ours(origin):
        return lambda function, _number: function
    seed = current_stream().child(origin).seed
    return lambda function, number: functools.partial(_run_task, hashed(seed, number, bits=128), function)


def _run_task(seed: int, function: Callable, /, *arguments: Any, **named: Any) -> Any:
    _this_thread.task_stream = RandomStream(seed)
    try:
        return function(*arguments, **named)
    finally:
        _this_thread.task_stream = None


def _before_fork() -> None:
    _this_thread.fork_stream = current_stream().child(_origin("fork"))


def _start_forked_child() -> None:
    """Seed `random` anew, as Python does in a forked child. NumPy's global generator stays as it was."""
    if stream := _this_thread.fork_stream:
        _use_stream(stream)
        random.seed(stream.draw(128))


def _setup_of_spawned_child() -> Callable[[], None]:
    return functools.partial(_start_spawned_child, current_stream().child(_origin("spawn")))


def _start_spawned_child(stream: RandomStream) -> None:
    install_streams(permanent, stream)
    random.seed(stream.draw(128))
    np.random.seed(stream.draw(32))
