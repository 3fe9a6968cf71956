"""Stopping on a signal: at once while there is nothing to lose, and else after the next save."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Self

from orchestrator.errors import Stopped

# `make` and `timeout` pass on a signal that the process also got directly.
_ECHO_S = 0.1
# A closed terminal, and the warnings of batch schedulers. Windows has none of them.
_WARNINGS = [
    getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)
]


class Stop:
    """Catches the signals that ask a process to end. Setting `event` from any thread acts like SIGTERM."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self._event = event or threading.Event()
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._is_deferred = False
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # `nohup` ignores SIGHUP, and a program that calls us may have its own use for the others.
            fatal = [number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_DFL]
            numbers = (signal.SIGINT, signal.SIGTERM, *fatal)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def requested(self) -> bool:
        return self.signal_number is not None

    @property
    def signal_number(self) -> int | None:
        """What has requested the stop, if anything has."""
        return self._signal or (signal.SIGTERM if self._event.is_set() else None)

    def raise_if_requested(self) -> None:
        if number := self.signal_number:
            raise Stopped(signal_number=number)

    def forget_interrupt(self) -> bool:
        """For a script that has caught the KeyboardInterrupt of a Ctrl-C. Returns whether there was one."""
        was_interrupted = self._signal == signal.SIGINT
        self._signal = None if was_interrupted else self._signal
        return was_interrupted

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, a first signal only sets `requested`."""
        outer, self._is_deferred = self._is_deferred, True
        try:
            yield
        finally:
            self._is_deferred = outer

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

    def _handle(self, number: int, _frame: object) -> None:
        if os.getpid() != self._process:  # a forked worker of the user's, which has nothing to save
            self.__exit__()
            signal.raise_signal(number)
            return
        if self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
            if not self._is_deferred:
                self.raise_if_requested()
            return
        # A scheduler follows its warning with SIGTERM, which must not cut the save short.
        is_insistent = number == signal.SIGINT or number == self._signal == signal.SIGTERM
        if is_insistent and time.monotonic() - self._signalled_at > _ECHO_S:
            if hasattr(sys, "ps1") or "ipykernel" in sys.modules:
                self.raise_if_requested()
            # As safe as a crash, which the run survives.
            os.write(2, b"\x1b[?25h\n" if sys.stderr.isatty() else b"")  # the progress bar hid the cursor
            os._exit(128 + number)
