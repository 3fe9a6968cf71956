"""Learn of a signal whose handler cannot run: Python runs none while the main thread is in native code."""

import os
import signal
import socket
import threading
from types import FrameType

from orchestrator.compat.python import current_frames

_listening: list["SignalWakeup"] = []


class SignalWakeup:
    """Has Python write each signal's number to a socket. Only the main thread can make one that `listens`."""

    def __init__(self, listens: bool) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._number: int | None = None
        self._position: tuple[FrameType, int] | None = None
        if listens:
            self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            _listening.append(self)

    def close(self) -> None:
        if self in _listening:
            _listening.remove(self)
            signal.set_wakeup_fd(self._previous)
        self._reader.close()
        self._writer.close()

    def unhandled(self) -> int | None:
        """Return the last signal while the main thread has not moved since. Call this every so often."""
        try:
            self._number = self._reader.recv(256)[-1]
            self._position = _main_threads_position()
        except (OSError, IndexError):  # nothing has come, or the socket is closed
            if self._number and _main_threads_position() != self._position:
                self._number = None
                self._position = None
        return self._number


def _main_threads_position() -> tuple[FrameType, int] | None:
    frame = current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return None
    return frame, frame.f_lasti


def _stop_listening() -> None:
    """Stop in a forked child, which shares the socket, and whose signals are none of its parent's."""
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)
