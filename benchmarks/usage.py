"""Run a command of ours, and measure its time and memory over all its processes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from benchmarks.processes import ORCHESTRATOR


@dataclass
class Usage:
    """What one command has used, over all its processes."""

    seconds: float = 0
    private_bytes: int = 0
    cpu_seconds: dict[int, float] = field(default_factory=dict)

    def sample(self, root: psutil.Process) -> None:
        private = 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error, OSError):
                private += private_bytes(process)
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        self.private_bytes = max(self.private_bytes, private)

    @property
    def cpu(self) -> float:
        return sum(self.cpu_seconds.values())

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu:.0f} CPU seconds, {self.private_bytes / 1e9:.2f} GB private"


def private_bytes(process: psutil.Process) -> int:
    """Return the memory that cannot be dropped: on Linux anonymous and shared memory, but no mapped files."""
    if sys.platform != "linux":
        return process.memory_full_info().uss
    lines = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8").splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def run_sampled(arguments: list[str], folder: Path, errors: IO[str] | None = None) -> tuple[Usage, str]:
    """Return the command's usage and its standard output. Its standard error goes to `errors`, or to ours."""
    started = time.perf_counter()
    usage = Usage()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        process = subprocess.Popen([*ORCHESTRATOR, *arguments], cwd=folder, stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                usage.sample(psutil.Process(process.pid))
                process.wait(0.2)
        usage.seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"{' '.join(arguments)} failed")
        output.seek(0)
        return usage, output.read()
