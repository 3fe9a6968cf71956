"""The host: how many cores and how much memory this process may use, and how busy they are."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.runtime.cluster import slurm

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The system counts time in ticks of 10 ms, so a shorter window gives noise.
SHORTEST_WINDOW_SECONDS = 0.5


def allowed_cores() -> set[int]:
    """Return the numbers of the cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Count the cores within this process's affinity mask, its cgroup's quota and its Slurm job."""
    cores = len(allowed_cores())
    for folder in _cgroup_folders("cpu"):
        quota = numbers_in(folder / "cpu.max") or (
            numbers_in(folder / "cpu.cfs_quota_us") + numbers_in(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return min(cores, slurm.cores() or cores)


def usable_memory() -> int:
    """Return the bytes of memory within the limits of the cgroup and of the Slurm job."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        limits += numbers_in(folder / "memory.max") + numbers_in(folder / "memory.limit_in_bytes")
    return min(*limits, slurm.memory() or limits[0])


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in version 1 or 2. A limit on any of them holds."""
    for line in text_of(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        root = CGROUP_ROOT
        if controller in controllers.split(","):
            root = CGROUP_ROOT / controller
        elif controllers:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            yield root / folder


class HostLoad:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cores = allowed_cores()
        self._last = self._clocks()

    def sample(self) -> dict[str, float]:
        """Measure memory, and CPU use since the last sample that had it, in percent of the allowed cores."""
        values = {"system/memory_mb": self._process.memory_info().rss / 1e6}
        if time.monotonic() - self._last[0] >= SHORTEST_WINDOW_SECONDS:
            before = self._last
            self._last = self._clocks()
            wall, own, everyone = (now - then for now, then in zip(self._last, before, strict=True))
            percent = 100 / (wall * len(self._cores))
            values["system/cpu_percent"] = min(100.0, own * percent)
            values["system/other_cpu_percent"] = min(100.0, max(0.0, (everyone - own) * percent))
        return values

    def _clocks(self) -> tuple[float, float, float]:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        busy = sum(times.user + times.system + getattr(times, "nice", 0) for times in cores)
        return time.monotonic(), time.process_time(), busy


def text_of(path: Path) -> str:
    """Read one of the kernel's small text files. One that is absent or hidden reads as empty."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def numbers_in(path: Path) -> list[int]:
    """Read a file's numbers, without "max" and "-1", which stand for no limit."""
    return [int(word) for word in text_of(path).split() if word.isdigit()]
