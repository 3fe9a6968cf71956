"""Stopping on a signal: at once while there is nothing to lose, and else after the next save.

The user's code may never return for that save. So a thread interrupts a call that outlasts the signal, and
ends the process if the call cannot be interrupted.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, NoReturn, Self

from orchestrator.compat.python import current_frames
from orchestrator.errors import Stopped
from orchestrator.runtime.signals.hangs import Wait, wait_for_another_thread, wait_in_own_thread
from orchestrator.runtime.signals.wakeup import SignalWakeup
from orchestrator.runtime.stacks import stack_of
from orchestrator.terminal import note

# `make` and `timeout` pass on a signal that the process also got directly.
_ECHO_S = 0.1
# A closed terminal, and the warnings of batch schedulers. Windows has none of them.
_WARNINGS = [
    getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)
]
# How long the user's code may go on after a signal, and then after it has been interrupted.
GRACE_S = 3.0
LAST_GRACE_S = 2.0
_LOOK_EVERY_S = 0.1
_entered: list["Stop"] = []
_forking = threading.local()


class Hung(Stopped):
    """The user's code was interrupted in the middle of a call, so what it was changing may be half done."""


class Stop:
    """Catches the signals that ask a process to end. Setting `event` from any thread acts like SIGTERM."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self._event = event or threading.Event()
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._is_deferred = False
        self._previous: dict[int, Any] = {}
        self._outside: set[FrameType] = set()  # the frames that called us, which we do not wait for
        self._to_interrupt: Wait | None = None
        self._has_interrupted = False
        self._last_save: Callable[[], None] | None = None
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            # `nohup` ignores SIGHUP, and a program that calls us may have its own use for the others.
            fatal = [number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_DFL]
            numbers = (signal.SIGINT, signal.SIGTERM, *fatal)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
            _entered.append(self)
        self._thread = threading.get_ident()
        self._outside = set(stack_of(sys._getframe()))
        self._wakeup = SignalWakeup(listens=is_main)
        threading.Thread(target=self._watch, name="orchestrator-stop", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._wakeup.close()
        self._outside = set()
        self.restore_handlers()
        if self in _entered:
            _entered.remove(self)

    @property
    def requested(self) -> bool:
        return self.signal_number is not None

    @property
    def signal_number(self) -> int | None:
        """Return what has requested the stop, if anything has."""
        if not self._signal and self._event.is_set():
            return signal.SIGTERM
        return self._signal

    def raise_if_requested(self) -> None:
        self.raise_if_hung()
        if number := self.signal_number:
            raise Stopped(signal_number=number)

    def raise_if_hung(self) -> None:
        """Call this after the user's code, which may have caught its interruption and returned."""
        if self._has_interrupted:
            raise Hung(signal_number=self.signal_number or signal.SIGTERM)

    def forget_interrupt(self) -> bool:
        """Forget a Ctrl-C whose KeyboardInterrupt a script has caught, and return whether there was one."""
        if self._signal != signal.SIGINT:
            return False
        self._signal = None
        self._has_interrupted = False
        return True

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, a first signal only sets `requested`, unless the user's code hangs."""
        was_deferred = self._is_deferred
        outside = self._outside
        self._outside = set(stack_of(sys._getframe()))
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = was_deferred
            self._outside = outside

    @contextlib.contextmanager
    def saving_if_stuck(self, save: Callable[[], None]) -> Iterator[None]:
        """Within this, another thread calls `save` if the user's code hangs and cannot be interrupted."""
        self._last_save = save
        try:
            yield
        finally:
            self._last_save = None

    def wait_for(self, work: Callable[[], None]) -> None:
        """Do long native work on another thread, so that this one can still see a signal."""
        outcome: Future[None] = Future()

        def attempt() -> None:
            try:
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, name="orchestrator-compile", daemon=True).start()
        while not wait([outcome], timeout=0.1).done:
            self.raise_if_requested()
        outcome.result()

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if hang := self._to_interrupt:  # the signal is from our own thread
            self._to_interrupt = None
            self._signal = self._signal or number
            if hang.frames[0] in stack_of(frame):
                self._has_interrupted = True
                self.raise_if_hung()
            return
        if self._signal is None:
            self._signal = number
            self._signalled_at = time.monotonic()
            if not self._is_deferred:
                self._say_where(frame)
                self.raise_if_requested()
            return
        # A scheduler follows its warning with SIGTERM, which must not cut the save short.
        is_insistent = number == signal.SIGINT or number == self._signal == signal.SIGTERM
        if is_insistent and time.monotonic() - self._signalled_at > _ECHO_S:
            if _is_interactive():
                self.raise_if_requested()
            _leave(number)

    def _say_where(self, frame: FrameType | None) -> None:
        if call := wait_in_own_thread(stack_of(frame, self._outside)):
            with contextlib.suppress(RuntimeError):  # the signal may have come in the middle of a write
                note(f"Interrupted in {call.place}.")

    def _watch(self) -> None:
        """On a thread of its own, time each wait for the user's code from the signal on."""
        watched: Wait | None = None
        since = 0.0
        is_interrupted = False
        while not self._has_ended.wait(_LOOK_EVERY_S):
            number = self._unhandled_signal() or self.signal_number
            current = self._current_wait() if number else None
            if not (number and current) or current != watched:
                watched = current
                since = time.monotonic()
                is_interrupted = False
            elif not is_interrupted and time.monotonic() - since > GRACE_S:
                self._interrupt(current, number)
                is_interrupted = True
            elif time.monotonic() - since > GRACE_S + LAST_GRACE_S:
                self._give_up(number)
                return

    def _unhandled_signal(self) -> int | None:
        """Return a signal of ours whose handler cannot run, because the main thread is in native code."""
        number = self._wakeup.unhandled()
        if number and signal.getsignal(number) == self._handle:
            return number
        return None

    def _current_wait(self) -> Wait | None:
        stack = stack_of(current_frames().get(self._thread), self._outside)
        elsewhere = wait_for_another_thread(stack)
        # As under Python, a script may catch the KeyboardInterrupt of a Ctrl-C and go on.
        if self._signal == signal.SIGINT and not self._is_deferred:
            return elsewhere
        own = wait_in_own_thread(stack)
        if own and elsewhere:
            return Wait(own.frames, elsewhere.place)
        return own or elsewhere

    def _interrupt(self, hang: Wait, number: int) -> None:
        note(f"The run hangs in {hang.place}, which has not returned {GRACE_S:.0f} s after the signal.")
        if signal.getsignal(number) != self._handle:  # a sweep's trial is not on the main thread
            return
        self._to_interrupt = hang
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(self._thread, number)  # this also ends a sleep, a read or a wait for a lock
        else:
            signal.raise_signal(number)

    def _give_up(self, number: int) -> None:
        self._has_interrupted = True  # so that the run's thread trains no further, should the call return now
        try:
            if save := self._last_save:
                save()
            note("It cannot be interrupted. The same command continues from the newest checkpoint.")
        finally:
            if not _is_interactive():  # a notebook keeps its kernel
                _leave(number)


def _hold_signals() -> None:
    """Block signals during a fork. Python drops one that reaches the child, and a pool waits for ever."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, *_WARNINGS])


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _leave_signals_to_child() -> None:
    """Give a forked worker of the user's the handlers that it has under Python. It has nothing to save."""
    own_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, *_WARNINGS)
    }
    while _entered:
        _entered.pop().restore_handlers()
    for number, handler in own_handlers.items():
        if handler is not None and not isinstance(getattr(handler, "__self__", None), Stop):
            signal.signal(number, handler)
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_leave_signals_to_child
    )


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _leave(number: int) -> NoReturn:
    """End the process now. That is as safe as a crash, which the run survives."""
    if sys.stderr.isatty():
        os.write(2, b"\x1b[?25h\n")  # the progress bar hid the cursor
    os._exit(128 + number)
