"""Start the processes that the benchmarks measure, from the checkout that is to be measured."""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ORCHESTRATOR = (sys.executable, "-m", "orchestrator")


@dataclass(frozen=True)
class Finished:
    """A command that has succeeded, with its standard output and the peak memory of its largest process."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


def import_measured_package() -> None:
    """Take `orchestrator` from PYTHONPATH or else from this checkout, here and in every new process.

    `python -m` puts the working folder before PYTHONPATH, which would hide another checkout.
    """
    os.environ["PYTHONPATH"] = os.pathsep.join(_checkouts())
    own_path = sys.path[:]
    _prefer_measured_checkout()
    importlib.import_module("orchestrator")
    # A spawned process inherits the path, and must find these benchmarks and not the other checkout's.
    sys.path[:] = own_path


def new_process() -> ProcessPoolExecutor:
    """Return a pool of one new interpreter, in which TensorFlow has not started."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prefer_measured_checkout)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Work in an empty folder, and remove it afterwards."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path(folder)


def run_command(command: Sequence[str], folder: Path | None = None) -> Finished:
    """Run a command and measure it. If it fails, exit with its messages."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode(errors='replace')}")
        output.seek(0)
        printed = output.read().decode(errors="replace")
    return Finished(seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss, printed)


def total_cpu_seconds() -> float:
    """Return the CPU time of this process and of the children that it has waited for."""
    return sum(os.times()[:4])


def _checkouts() -> list[str]:
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return list(dict.fromkeys([*map(os.path.abspath, given), str(ROOT)]))


def _prefer_measured_checkout() -> None:
    sys.path[:0] = _checkouts()
