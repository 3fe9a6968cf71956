"""Runs commands on a machine with GPUs: the stand-in, or this one if it has real cards."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from orchestrator.runtime.devices.discovery import mask_for
from orchestrator.runtime.devices.gpu import Gpu
from tests.gpu.standin.environment import prepend, with_cards

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Report:
    """What one process did on the stand-in's cards. standin/README.md describes the fields."""

    pid: int
    cards_used: list[int]
    copies: dict[str, int]
    bytes: dict[str, int]
    waits: int
    operations: dict[str, int]
    uncomputed: dict[str, int]


@dataclass(frozen=True)
class Finished:
    """A command that has ended. `reports` has one for each process that started CUDA on the stand-in."""

    returncode: int
    stdout: str
    stderr: str
    reports: list[Report]

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def cards_by_process(self) -> list[list[int]]:
        """The physical cards of each process that computed on any, in sorted order."""
        return sorted(report.cards_used for report in self.reports if report.cards_used)


@dataclass(frozen=True)
class Running:
    """A command that has started. `folder` receives its output and its reports."""

    process: subprocess.Popen
    folder: Path
    trust_values: bool
    timeout: float

    def wait(self) -> Finished:
        """Wait for the command, and fail the test if it trusts values that were never computed."""
        try:
            self.process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            pytest.fail(f"The command did not end in {self.timeout} seconds.\n{self._read('stderr')}")
        reports = [_read_report(path) for path in sorted(self.folder.glob("reports/*.json"))]
        finished = Finished(self.process.returncode, self._read("stdout"), self._read("stderr"), reports)
        if self.trust_values:
            _fail_if_uncomputed(finished)
        return finished

    def kill(self) -> None:
        """Kill the command and all its descendants, as the loss of the machine would."""
        if self.process.poll() is not None:
            return
        root = psutil.Process(self.process.pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _read(self, name: str) -> str:
        return (self.folder / name).read_text(encoding="utf-8", errors="replace")


class Machine:
    """A machine with cards. Every method takes the options of `start`."""

    is_standin: bool
    tolerance: float  # how far a loss may be from the CPU's, relatively

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self._folders = folders
        self._started: list[Running] = []

    def orchestrator(self, *arguments: object, **options) -> Finished:
        """Run a command of the product to its end."""
        return self.python("-m", "orchestrator", *arguments, **options)

    def python(self, *arguments: object, **options) -> Finished:
        """Run Python with these arguments to its end."""
        return self.start(*arguments, **options).wait()

    def start(
        self,
        *arguments: object,
        cwd: Path,
        cards: int = 1,
        skip_xla: bool = False,
        memory_mb: int | None = None,
        fault: str | None = None,
        env: Mapping[str, str] | None = None,
        trust_values: bool = True,
        timeout: float = 600,
    ) -> Running:
        """Start Python with these arguments. It can import `tests`, and on the stand-in `gpu_standin`.

        Args:
            cwd: The working folder.
            cards: The number of cards. The test is skipped if there are fewer real ones.
            skip_xla: Whether the stand-in runs `jit_compile=True` as a plain graph, so that values are real.
                Real cards compile either way.
            memory_mb: The size of a card. The test is skipped on real cards.
            fault: "no-cuda", "no-vmm" or "bad-nccl". The test is skipped on real cards.
            env: Further environment variables.
            trust_values: Pass False if the test looks only at counts, errors or compilation. Otherwise it
                fails when the stand-in leaves anything uncomputed.
            timeout: The seconds after which `wait` kills the command and fails the test.
        """
        folder = self._folders.mktemp("command")
        settings = {"STANDIN_REPORTS": str(folder / "reports")}
        if skip_xla:
            settings["STANDIN_XLA"] = "skip"
        if memory_mb is not None:
            settings["STANDIN_MEMORY_MB"] = str(memory_mb)
        if fault is not None:
            settings["STANDIN_FAULT"] = fault
        environment = self._environment(cards, settings, env or {})

        command = [sys.executable, *map(str, arguments)]
        with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
            process = subprocess.Popen(
                command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
        running = Running(process, folder, trust_values, timeout)
        self._started.append(running)
        return running

    def close(self) -> None:
        """Kill what a failed test left running."""
        for running in self._started:
            running.kill()

    def _environment(self, cards: int, settings: dict[str, str], extra: Mapping[str, str]) -> dict[str, str]:
        raise NotImplementedError


class StandinMachine(Machine):
    is_standin = True
    tolerance = 1e-4

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        super().__init__(folders)
        # Cards are claimed in the temporary folder, and another test process has cards of the same names.
        # Pytest's own folders have paths too long for Ray's sockets.
        self._temporary = tempfile.mkdtemp(prefix="gpu")

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._temporary, ignore_errors=True)

    def _environment(self, cards: int, settings: dict[str, str], extra: Mapping[str, str]) -> dict[str, str]:
        return with_cards(cards, _inherited({"TMPDIR": self._temporary, **extra}) | settings)


class RealMachine(Machine):
    is_standin = False
    tolerance = 2e-2  # recent cards multiply in TF32

    def __init__(self, folders: pytest.TempPathFactory, cards: list[Gpu]) -> None:
        super().__init__(folders)
        self._cards = cards

    def _environment(self, cards: int, settings: dict[str, str], extra: Mapping[str, str]) -> dict[str, str]:
        if "STANDIN_FAULT" in settings or "STANDIN_MEMORY_MB" in settings:
            pytest.skip("only the stand-in can imitate a fault or a card's size")
        if cards > len(self._cards):
            pytest.skip(f"the test needs {cards} of this machine's {len(self._cards)} GPUs")
        return _inherited({**mask_for(self._cards[:cards]), **extra})


def _inherited(extra: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment without its mask of cards, and with `extra` added."""
    environment = dict(os.environ)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment.update(extra)
    prepend(environment, "PYTHONPATH", str(ROOT))
    return environment


def _read_report(path: Path) -> Report:
    return Report(pid=int(path.stem), **json.loads(path.read_text(encoding="utf-8")))


def _fail_if_uncomputed(finished: Finished) -> None:
    names = sorted({name for report in finished.reports for name in report.uncomputed})
    # A killed process may have printed the warning without writing its last report.
    if names or "computed nothing, so values may be wrong" in finished.stderr:
        pytest.fail(
            f"The stand-in did not compute {names[:5]}, so values may be wrong. Pass skip_xla=True, or "
            f"trust_values=False if the test looks only at counts, errors or compilation.\n{finished.stderr}"
        )
