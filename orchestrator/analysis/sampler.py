"""A thread that looks at the other threads' stacks now and then."""

import random
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, Self

from orchestrator.compat.python import current_frames
from orchestrator.runtime.stacks import (
    Line,
    Role,
    Stack,
    frames_outside,
    innermost_line,
    lines_of,
    reduce_stack,
    role_of,
)

LONGEST_INTERVAL_S = 0.25
# The interval grows with the run, so that about this many samples stand behind any share.
SAMPLES_WANTED = 500
STALL_S = 0.5
# A thread that wants the GIL waits this long before it asks for it. At Python's own 5 ms the sampler would
# get the GIL only when the next compiled step lets go of it, and miss any shorter stretch of Python.
SWITCH_INTERVAL_S = 0.0002


class StackSample(NamedTuple):
    """What the program was doing at one moment.

    Attributes:
        helper: The stack of another thread, which the watched one may be waiting for.
        stalled: Whether this is the first stall seen here. A single one may be garbage collection, or a
            suspended process.
    """

    phase: str | None
    stack: Stack
    helper: Stack = ()
    stalled: bool = False


class Sampler:
    """Watches the thread that enters it, below the frame that enters it.

    A sample holds the GIL for some tens of microseconds: it only walks frames and adds to a dictionary.
    Reading source files and making sense of the stacks wait until somebody asks.
    """

    def __init__(self, interval_s: float, phase: Callable[[], str | None] = lambda: None) -> None:
        self._first_interval_s = interval_s
        self._phase = phase
        self._seconds: defaultdict[StackSample, float] = defaultdict(float)
        self._traces: Counter[Line | None] = Counter()
        self._stalled: set[StackSample] = set()
        self._last_trace: FrameType | None = None
        self._running = threading.Lock()  # waiting on a bare lock runs no Python, unlike waiting on an Event
        self._thread = threading.Thread(target=self._keep_sampling, name="stack-sampler", daemon=True)

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
        self._usual_switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(min(SWITCH_INTERVAL_S, self._usual_switch_interval))
        self._running.acquire()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.release()
        sys.setswitchinterval(self._usual_switch_interval)
        self._thread.join()
        self._outside.clear()
        self._last_trace = None

    def seconds(self) -> dict[StackSample, float]:
        return self._seconds.copy()

    def traces(self) -> dict[Line | None, int]:
        """Count the traces that each of the user's lines was seen to start. Very short ones can be missed."""
        return dict(self._traces)

    def _keep_sampling(self) -> None:
        # Uneven intervals cannot fall into step with the loop. The generator is private, so that
        # the user's random numbers stay what they were.
        jitter = random.Random(0)
        started = last = time.perf_counter()
        interval = self._first_interval_s
        while not self._running.acquire(timeout=interval * (0.5 + jitter.random())):
            now = time.perf_counter()
            sample = self._take_sample()
            if now - last > STALL_S and sample not in self._stalled:
                self._stalled.add(sample)
                sample = sample._replace(stalled=True)
            # Weigh it by the time that really passed: a call that holds the GIL delays the sample.
            self._seconds[sample] += now - last
            last = now
            interval = min(max(interval, (now - started) / SAMPLES_WANTED), LONGEST_INTERVAL_S)

    def _take_sample(self) -> StackSample:
        phase = self._phase()
        if phase in ("startup", "compile"):
            return StackSample(phase, ())
        frames = current_frames()
        # Holding our own frame would make a cycle, and keep every thread's locals until a collection.
        del frames[threading.get_ident()]
        stack, trace = reduce_stack(frames.pop(self._watched, None), self._outside)
        if trace is not None and trace is not self._last_trace:
            self._traces[line_that_traces(stack)] += 1
        self._last_trace = trace
        if stack and isinstance(stack[0], Line):
            return StackSample(phase, stack)
        busy = [reduce_stack(frame)[0] for frame in frames.values() if role_of(frame) is not Role.WAIT]
        helpers = [helper for helper in busy if Role.CALLBACK in helper or lines_of(helper)]
        likeliest = max(helpers, key=lambda helper: Role.CALLBACK in helper, default=())
        return StackSample(phase, stack, likeliest)


def line_that_traces(stack: Stack) -> Line | None:
    return innermost_line(frames_outside(stack, Role.TRACE))
