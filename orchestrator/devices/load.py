"""How busy this process keeps the host, and how busy others keep the same cores."""

import os
import time

import psutil

# The system counts time in ticks of 10 ms, so a shorter window gives noise.
SHORTEST_WINDOW_SECONDS = 0.5


class HostLoad:
    def __init__(self) -> None:
        self._process = psutil.Process()
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        self._last = self._clocks()

    def sample(self) -> dict[str, float]:
        """CPU use is since the last sample that had it, in percent of the cores that we may use."""
        values = {"system/memory_mb": self._process.memory_info().rss / 1e6}
        if time.monotonic() - self._last[0] >= SHORTEST_WINDOW_SECONDS:
            before, self._last = self._last, self._clocks()
            wall, own, everyone = (now - then for now, then in zip(self._last, before, strict=True))
            percent = 100 / (wall * len(self._cores))
            values["system/cpu_percent"] = min(100.0, own * percent)
            values["system/other_cpu_percent"] = min(100.0, max(0.0, (everyone - own) * percent))
        return values

    def _clocks(self) -> tuple[float, float, float]:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        busy = sum(times.user + times.system + getattr(times, "nice", 0) for times in cores)
        return time.monotonic(), time.process_time(), busy
