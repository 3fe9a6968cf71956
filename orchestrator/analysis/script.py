"""Run any Python script, unchanged, under the sampler."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

from orchestrator.analysis.attribution import attribute
from orchestrator.analysis.findings import Diagnosis, Measurements, find
from orchestrator.analysis.sampler import Sampler
from orchestrator.compat.python import current_frames
from orchestrator.errors import Stopped, is_disk_full
from orchestrator.runtime.clock import PHASES
from orchestrator.runtime.devices import discovery
from orchestrator.runtime.devices.advice import raise_if_start_failed
from orchestrator.runtime.stacks import format_user_traceback, is_users_file

# More often than in a run: here the samples are all there is to count traces and split the time by.
SAMPLE_EVERY_S = 0.02
_PHASE_OF = {"python": "other", "eager": "compute", "py_function": "compute"}


@dataclass(frozen=True)
class Outcome:
    diagnosis: Diagnosis
    exit_status: int
    # The number of the signal, if one ended the script.
    stopped_by: int | None


def diagnose_script(
    script: Path,
    command_line: Sequence[str],
    code: CodeType | None = None,
    phase: Callable[[], str | None] = lambda: None,
    ended_by: type[BaseException] = SystemExit,
) -> Outcome:
    """Run `script` in this process as Python itself would. However it ends, there is an outcome.

    Args:
        command_line: Its `sys.argv`.
        code: What to run in place of the file's own source.
        phase: The ledger's phase while our engine runs, and None at other times.
        ended_by: An exception by which the caller ends the script early, with status 0.
    """
    folder = Path.cwd()
    process = os.getpid()
    exit_status = 0
    stopped_by: int | None = None
    with _as_main_program(script, command_line), Sampler(SAMPLE_EVERY_S, phase) as sampler:
        try:
            exit_status = _run(script.absolute(), code)
        except KeyboardInterrupt as interrupt:
            stopped_by = signal.SIGINT
            if isinstance(interrupt, Stopped):
                stopped_by = interrupt.exit_status - 128
        except ended_by:
            pass
        if os.getpid() != process:
            if stopped_by:
                exit_status = 128 + stopped_by
            _end_forked_child(exit_status)
    return Outcome(_diagnosis(sampler, folder), exit_status, stopped_by)


def _diagnosis(sampler: Sampler, folder: Path) -> Diagnosis:
    costs = attribute(sampler.seconds())
    seconds = dict.fromkeys(PHASES, 0.0)
    for cost, spent in costs.items():
        if cost.awaited:
            seconds["input"] += spent
        else:
            seconds[_PHASE_OF.get(cost.activity, cost.activity)] += spent
    idle_gpus = []
    if seconds["compute"]:
        idle_gpus = _idle_gpus()
    evidence = Measurements(costs, sampler.traces(), is_script=True, idle_gpus=idle_gpus, folder=folder)
    return Diagnosis(find(evidence), seconds)


@contextmanager
def _as_main_program(script: Path, command_line: Sequence[str]) -> Iterator[None]:
    argv = sys.argv
    path = sys.path[:]
    sys.argv = list(command_line)
    # Python puts the script's folder where it has put ours.
    if not sys.flags.safe_path:
        del sys.path[:1]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        yield
    finally:
        sys.argv = argv
        sys.path[:] = path
        _flush_open_files()


def _end_forked_child(exit_status: int) -> NoReturn:
    """End a child that has left the script, as Python would. The run and our threads are its parent's."""
    atexit._run_exitfuncs()
    _flush_open_files()
    os._exit(exit_status)


def _flush_open_files() -> None:
    """Flush the script's unclosed files, which TensorFlow's references to its globals can keep alive."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                each.flush()


def _run(script: Path, code: CodeType | None) -> int:
    threads_before = set(threading.enumerate())
    try:
        # It stays in `sys.modules`, where exit handlers and pickles look for the script's classes.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = str(script)
        exec(code or compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))
        # Python waits for the script's own threads too. A pool's workers end only when Python does.
        for thread in set(threading.enumerate()) - threads_before:
            if not thread.daemon and runs_users_code(thread):
                thread.join()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception as error:
        if is_disk_full(error):  # no fault of the script's, so a sweep stops and can continue
            raise
        raise_if_start_failed(error)
        print(format_user_traceback(error), file=sys.stderr)
        return 1
    return 0


def runs_users_code(thread: threading.Thread) -> bool:
    frame = current_frames().get(thread.ident or 0)
    if frame is None:
        return False
    return any(is_users_file(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame))


def _idle_gpus() -> list[str]:
    """Return the machine's GPUs, if the script used TensorFlow and none of them."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is None:
        return []
    devices = [device.name for device in tensorflow.config.list_logical_devices("GPU")]
    with suppress(ValueError):  # a plug-in's device may keep no statistics
        if not any(tensorflow.config.experimental.get_memory_info(name)["peak"] for name in devices):
            return [gpu.name for gpu in discovery.visible_gpus()] or devices
    return []
