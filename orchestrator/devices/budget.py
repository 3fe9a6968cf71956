"""How many cores and how much memory this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.devices.system_files import numbers_in, text_of

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores within this process's affinity mask and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        quota = numbers_in(folder / "cpu.max") or (
            numbers_in(folder / "cpu.cfs_quota_us") + numbers_in(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def usable_memory() -> int:
    """Bytes of memory, within the cgroup's limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        limits += numbers_in(folder / "memory.max") + numbers_in(folder / "memory.limit_in_bytes")
    return min(limits)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2: a limit on any of them holds."""
    for line in text_of(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            yield from (root / folder for folder in (own, *own.parents))
