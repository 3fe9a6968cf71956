"""Run a function in a process of its own, which shares this one's terminal and ends with it."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import psutil

from orchestrator.config.user_code import code_root, snapshot_root
from orchestrator.errors import OrchestratorError, RunFailed, Stopped, UserError, disk_full_error
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.file_errors import explain_forbidden
from orchestrator.runtime.stacks import format_user_traceback
from orchestrator.terminal import outlive_readers, use_utf8

_TICK_S = 0.2
# A process is frozen when it has neither sent a heartbeat nor computed for this long.
_FROZEN_S = 30.0
_COMPUTING_S = 1.0
_parents: list["Parent"] = []


@dataclass(frozen=True)
class SubprocessOptions:
    """What the function may need of the process that started it.

    Args:
        is_stopping: When it turns true, the function gets a signal to save and end.
        answer: Gives the answer to `Parent.ask`.
        time_up: Is passed on to `Parent.time_up`.
    """

    is_stopping: Callable[[], bool]
    answer: Callable[[Any], Any] | None = None
    time_up: threading.Event | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    stands_alone: bool = False  # without this process's `sys.path` and standard input


@dataclass
class Attempts:
    """What a function's earlier processes have told of their run."""

    count: int = 0
    run_id: str | None = None
    step: int = 0  # the last at which one started to train


class Crashed(Exception):
    """The process was killed, froze, or asked to be started again. The message says which."""


class Parent:
    """The process that started this one."""

    def __init__(self, connection: Connection, attempts: Attempts) -> None:
        self.run_id = attempts.run_id
        self.is_restart = attempts.count > 0
        self.time_up = threading.Event()
        self._connection = connection
        self._sending = threading.Lock()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="orchestrator-parent", daemon=True).start()

    def tell(self, kind: str, content: Any = None) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send((kind, content))

    def ask(self, question: Any) -> Any:
        self.tell("question", question)
        return self._answers.get()

    def restart(self, reason: str) -> NoReturn:
        """End as in a crash, which a run survives. No thread that is stuck can hold this up."""
        self.tell("restart", reason)
        while True:
            signal.pause()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if not self._connection.poll(1):
                    self.tell("heartbeat")
                    continue
                kind, content = self._connection.recv()
                if kind == "time_up":
                    self.time_up.set()
                else:
                    self._answers.put(content)
        os.kill(os.getpid(), signal.SIGKILL)


def current_parent() -> Parent | None:
    """Return None unless `run_in_subprocess` started this process."""
    return next(iter(_parents), None)


def tell_parent(kind: str, content: Any) -> None:
    """Set a field of the parent's `Attempts`, if there is a parent."""
    if parent := current_parent():
        parent.tell(kind, content)


def restarted_run() -> str | None:
    """Return the id of the run that this process was started again for. It is given out once."""
    if parent := current_parent():
        run_id = parent.run_id
        parent.run_id = None
        return run_id
    return None


def require_posix(what: str) -> None:
    """Refuse work that needs `run_in_subprocess`, on a system that cannot ask a process to save and end."""
    if not hasattr(signal, "SIGUSR1"):
        raise UserError(
            f"{what} needs Linux or macOS.\nOn Windows, use WSL2, or `run` the script on its own."
        )


def run_in_subprocess(function: Callable[[], Any], options: SubprocessOptions, attempts: Attempts) -> Any:
    """Return what `function()` returns in a new process, or raise what it raises. `attempts` is updated.

    Raises:
        Crashed: Once the process, and all that it started, has ended.
    """
    ours, theirs = Pipe()
    python = [sys.executable]
    stdin = None
    path = sys.path
    if options.stands_alone:
        python.append("-P")
        stdin = subprocess.DEVNULL
        path = []
    command = [*python, "-m", "orchestrator.runtime.subprocesses", str(theirs.fileno())]
    variables = {**options.variables, **os.environ}
    with subprocess.Popen(command, stdin=stdin, env=variables, pass_fds=[theirs.fileno()]) as process, ours:
        theirs.close()
        child = _Child(process)
        try:
            with contextlib.suppress(OSError):
                ours.send((path, snapshot_root(), state.assigned, attempts))
                ours.send(function)
            kind, outcome = _follow(ours, child, options, attempts)
            process.wait()
        except BaseException:
            child.kill()
            raise
    if kind == "error":
        raise outcome
    return outcome


def _follow(
    connection: Connection, child: "_Child", options: SubprocessOptions, attempts: Attempts
) -> tuple[str, Any]:
    is_stopping = is_time_up = False
    while True:
        if not is_stopping and options.is_stopping():
            is_stopping = True
            # Not the signal itself: the terminal has sent it Ctrl-C too, and a second one ends it unsaved.
            child.process.send_signal(signal.SIGUSR1)
        status = child.process.poll()  # first, so that its last words are read
        kind = content = None
        try:
            if not is_time_up and options.time_up and options.time_up.is_set():
                is_time_up = True
                connection.send(("time_up", None))
            if connection.poll(_TICK_S):
                kind, content = connection.recv()
            if kind == "question":
                connection.send(("answer", options.answer and options.answer(content)))
        except (EOFError, OSError):
            kind = None
            status = child.process.wait()
        if kind in ("result", "error"):
            return kind, content
        if kind == "restart":
            raise Crashed(content)
        if kind in ("run_id", "step"):
            setattr(attempts, kind, content)
        if kind:
            child.note_life()
        elif status is None:
            child.note_silence()
        elif status < 0 or is_stopping:
            raise Crashed(f"the chief was ended by signal {abs(status)}")
        else:
            raise RunFailed(f"The run's process ended with status {status}.")


class _Child:
    """A process and its descendants. Its times are counted in ticks, which pause with it under Ctrl-Z."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self._own = psutil.Process(process.pid)
        self._descendants: set[psutil.Process] = set()
        self._silent_s = self._cpu_s = 0.0

    def note_life(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._descendants = {each for each in self._descendants if each.is_running()}
            self._descendants.update(self._own.children(recursive=True))
            self._cpu_s = sum(self._own.cpu_times()[:2])
            self._silent_s = 0.0

    def note_silence(self) -> None:
        self._silent_s += _TICK_S
        if self._silent_s > _FROZEN_S:
            # Native code may keep the heartbeat's thread from running.
            if sum(self._own.cpu_times()[:2]) - self._cpu_s < _COMPUTING_S:
                raise Crashed(f"the chief has not answered for {_FROZEN_S:.0f} s")
            self.note_life()

    def kill(self) -> None:
        self.note_life()
        for process in (self._own, *self._descendants):
            with contextlib.suppress(psutil.Error):
                process.kill()


def serve(descriptor: int) -> None:
    """Run the function that `run_in_subprocess` sends, and send back its outcome."""
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    gc.set_threshold(50_000)
    use_utf8()
    outlive_readers()
    path, snapshot, gpu_ids, attempts = connection.recv()
    state.assign_gpus(gpu_ids)
    sys.path[:] = path or sys.path
    function = connection.recv_bytes()
    parent = Parent(connection, attempts)
    _parents.append(parent)
    try:
        with code_root(snapshot) if snapshot else contextlib.nullcontext():
            parent.tell("result", pickle.loads(function)())
    except KeyboardInterrupt as stop:
        if not isinstance(stop, Stopped):
            stop = Stopped()
        parent.tell("error", stop)
        sys.stdout.flush()
        os._exit(0)  # a thread may still be compiling or gathering
    except BaseException as error:
        parent.tell("error", _portable(error))


def _portable(error: BaseException) -> BaseException:
    if known := disk_full_error(error) or explain_forbidden(error):
        return known
    if isinstance(error, Exception) and not isinstance(error, OrchestratorError):
        return RunFailed(format_user_traceback(error))
    if not isinstance(error, RunFailed):
        return error
    plain = RunFailed(str(error))  # its subclasses take other arguments
    plain.exit_status = error.exit_status
    return plain
