"""Start one of the kill campaign's commands, kill it, and tell from its probe where it was."""

import ctypes
import gc
import importlib
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.crashes.crash_workloads import WORKLOADS, Workload
from benchmarks.crashes.kill_probe import sitecustomize as probe
from benchmarks.processes import ORCHESTRATOR

AT_WORK = ("training", "evaluating", "saving")
_CALL = "import sys, orchestrator; orchestrator.train(sys.argv[1:])"
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.01
_LEFT_BEHIND_AFTER_S = 90
SLOW_IMPORTS = (
    "mlflow.store.tracking.sqlalchemy_workspace_store",
    "mlflow.tracking",
    "sklearn.datasets",
    "pandas",
    "orchestrator.cli.train",
    "orchestrator.cli.closing",
    "orchestrator.cli.script",
    "orchestrator.jobs.run",
    "orchestrator.workloads.script.fit.dispatch",
    "orchestrator.workloads.script.final_model",
    "orchestrator.workloads.configured.execute",
    "orchestrator.jobs.train",
)


class Failure(Exception):
    """The guarantee was broken."""


@dataclass(frozen=True)
class Aim:
    """The kill comes a random moment after the first of these is reached."""

    steps: float = float("inf")  # trained since the last start or kill
    cpu_s: float | None = None
    at_the_end: bool = False


def preload() -> None:
    """Import what a fork would, and start nothing. This process adopts orphans, to see them end."""
    from orchestrator.compat.mlflow import import_mlflow
    from orchestrator.config.compose import compose
    from orchestrator.runtime.devices.quiet import import_tensorflow
    from orchestrator.runtime.devices.runtime import has_started

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.set_threshold(50_000)
    import_tensorflow()
    import_mlflow()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    importlib.import_module("orchestrator.compat.keras_hub").import_keras_hub()
    importlib.import_module("sqlalchemy.orm").configure_mappers()
    compose(WORKLOADS["dense"].words([]))  # Hydra builds its parsers at their first use
    assert not has_started()
    gc.freeze()


class Attempt:
    """One start of a command: a new interpreter if `is_cold`, and else a fork of this process."""

    def __init__(self, folder: Path, workload: Workload, more: list[str], is_cold: bool) -> None:
        self._folder = folder
        self._probes = folder / ".probes"
        shutil.rmtree(self._probes, ignore_errors=True)
        self._probes.mkdir()
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            self._become(workload, workload.words(more), is_cold)
        self._process = psutil.Process(self.pid)

    @property
    def steps(self) -> int:
        return sum(numbers[probe.STEPS] for numbers in self._readings().values())

    @property
    def cpu_s(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def wait_for(self, aim: Aim) -> bool:
        """Wait until the aim is reached, and return whether the command is still running."""
        first = self.steps

        def is_reached() -> bool:
            readings = self._readings().values()
            return (
                sum(numbers[probe.STEPS] for numbers in readings) - first >= aim.steps
                or (aim.cpu_s is not None and self.cpu_s >= aim.cpu_s)
                or (aim.at_the_end and any(numbers[probe.STAGE] == probe.AFTER_LOOP for numbers in readings))
            )

        return self._wait(is_reached)

    def kill(self, aim: Aim, moments: random.Random, may_spare_driver: bool) -> tuple[str, bool] | None:
        """Kill a process, and return its phase and whether that ended the command. None means too late."""
        if not self.wait_for(aim):
            return None
        longest_wait_s = 0.3 if aim.at_the_end else 0.01
        time.sleep(moments.uniform(0, longest_wait_s))
        if not self._wait(lambda: True):
            return None
        readings = {pid: numbers for pid, numbers in self._readings().items() if psutil.pid_exists(pid)}
        trainer = max(readings, key=lambda pid: (readings[pid][probe.STAGE] == probe.IN_LOOP, pid), default=0)
        victim = self.pid
        if trainer and may_spare_driver and moments.random() < 0.6:
            victim = trainer
        os.kill(victim, signal.SIGKILL)
        time.sleep(_POLL_S)
        # What a dead process wrote last. A worker that outlives its driver is judged by the moment before.
        if victim == trainer:
            readings = self._readings()
        return _phase(readings.get(trainer)), victim == self.pid

    def end(self) -> None:
        """Wait for the command and all that it started. Raises `Failure` if it fails or leaves a process."""
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        deadline = time.monotonic() + _LEFT_BEHIND_AFTER_S
        while left := psutil.Process().children():
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.1)
            if time.monotonic() > deadline:
                names = [" ".join(process.cmdline()) for process in left]
                for process in left:
                    process.kill()
                raise Failure(f"left behind: {names}")
        if status not in (0, -signal.SIGKILL):
            raise Failure(f"exit status {status}")

    def _wait(self, is_reached: Callable[[], bool]) -> bool:
        while not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if is_reached():
                return True
            time.sleep(_POLL_S)
        return False

    def _readings(self) -> dict[int, memoryview]:
        contents = {int(file.name): file.read_bytes() for file in self._probes.iterdir()}
        return {pid: memoryview(content).cast("i") for pid, content in contents.items() if content}

    def _become(self, workload: Workload, words: list[str], is_cold: bool) -> None:
        status = 70
        try:
            os.chdir(self._folder)
            os.environ[probe.FOLDER] = str(self._probes)
            log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            if is_cold:
                print("--- cold start", flush=True)
                if workload.is_python_call:
                    os.execv(sys.executable, [sys.executable, "-c", _CALL, *words])
                os.execv(sys.executable, [*ORCHESTRATOR, *words])
            print("--- fork", flush=True)
            import orchestrator
            from orchestrator.cli.main import dispatch

            sys.path[0] = ""
            if workload.is_python_call:
                orchestrator.train(words)
                status = 0
            else:
                status = dispatch(words)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def _phase(numbers: memoryview | None) -> str:
    if numbers is None or numbers[probe.STAGE] == probe.BEFORE_LOOP:
        return "starting or restoring"
    if numbers[probe.STAGE] == probe.AFTER_LOOP:
        return "finishing"
    phase = probe.PHASES[numbers[probe.LEDGER_PHASE]]
    if numbers[probe.IS_WRITING] or phase == "saving":
        return "saving"
    if phase in ("startup", "compile") or not numbers[probe.STEPS]:
        return "compiling"
    if phase == "evaluation":
        return "evaluating"
    return "training"
