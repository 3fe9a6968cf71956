"""The Ray actor that runs trials, one after another, in one warm process.

A trial runs in a thread, and the driver always has one call open that waits for its events. So progress,
pruning, stopping and the worker's death all arrive the same way.
"""

import contextlib
import gc
import os
import queue
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from orchestrator.errors import OrchestratorError, UserError, is_disk_full
from orchestrator.runtime.stacks import format_user_traceback

# The longest that a request to stop waits before the worker sees it.
POLL_SECONDS = 0.5
_RAYS_OWN = re.compile(r":(job_id|task_\w+|actor_name):")


@dataclass(frozen=True)
class Printed:
    line: str


@dataclass(frozen=True)
class Asked:
    """The job waits for the driver's answer."""

    question: Any


@dataclass(frozen=True)
class Ended:
    result: Any = None
    error: str | None = None
    refused: bool = False  # the error is a `UserError`
    stopped: bool = False
    disk_full: bool = False
    memory: int = 0


WorkerEvent = Printed | Asked | Ended


class DriverLink:
    """How a job sends events to the driver, and receives its answers and its requests to end."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.time_up = threading.Event()  # asks the job to score what it has, and finish
        self.events: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask(self, question: Any) -> Any:
        self.events.put(Asked(question))
        return self.answers.get()


class Worker:
    def __init__(self) -> None:
        self._link = DriverLink()
        self._asked = False
        self._output = _CapturedOutput()

    def warm_up(self, prepare: Callable[[], None]) -> list[WorkerEvent]:
        # Importing makes a million long-lived objects, so collect garbage less often.
        gc.set_threshold(50_000)
        prepare()
        gc.freeze()
        return []

    def start(self, job: Callable[[DriverLink], Any]) -> list[WorkerEvent]:
        threading.Thread(target=self._run, args=(job,), name="trial", daemon=True).start()
        return self.poll(None, stop=False)

    def poll(self, answer: Any, stop: bool, time_up: bool = False) -> list[WorkerEvent]:
        if time_up:
            self._link.time_up.set()
        if stop:
            self._link.stop.set()
        if self._asked:
            self._link.answers.put(answer)
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._link.events.get(timeout=POLL_SECONDS))
        self._asked = any(isinstance(item, Asked) for item in events)
        return [*self._output.new_lines(), *events]

    def _run(self, job: Callable[[DriverLink], Any]) -> None:
        outcome: dict[str, Any]
        try:
            outcome = {"result": job(self._link)}
        except KeyboardInterrupt:
            outcome = {"stopped": True}
        except OrchestratorError as error:
            outcome = {"error": str(error), "refused": isinstance(error, UserError)}
        except BaseException as error:
            disk_full = is_disk_full(error)
            outcome = {"error": format_user_traceback(error), "disk_full": disk_full}
        gc.collect()  # frees the job's tensors before the next job allocates its own
        self._link.events.put(Ended(**outcome, memory=_private_memory()))


class _CapturedOutput:
    """All that this process prints from now on, native code too."""

    def __init__(self) -> None:
        # A file rather than a pipe, which would block a writer that holds the GIL once it is full.
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._read = 0
        for descriptor in (1, 2):
            os.dup2(self._file.fileno(), descriptor)
        sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115

    def new_lines(self) -> list[Printed]:
        size = os.fstat(self._file.fileno()).st_size
        self._file.seek(self._read)
        whole, newline, _ = self._file.read(size - self._read).rpartition(b"\n")
        self._read += len(whole + newline)
        lines = (whole + newline).decode(errors="replace").split("\n")[:-1]
        # Of a progress bar, only the last state counts.
        return [Printed(line.rstrip("\r").rpartition("\r")[2]) for line in lines if not _RAYS_OWN.match(line)]


def _private_memory() -> int:
    """Return this process's memory without mapped data, which is shared and which the system takes back."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
