"""Where a run's wall time went, in phases that add up to the whole."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

PHASES = ("startup", "compile", "input", "compute", "evaluation", "saving", "other")


class TimeLedger:
    """Charges each moment to exactly one phase: the innermost open one, or else `other`.

    Only the training thread opens phases. Any thread may read `current`.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.current = "other"
        self.openings: Counter[str] = Counter()
        self.clock = clock
        self._since = clock()
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if name not in PHASES:
            raise ValueError(f"unknown phase {name!r}: choose from {', '.join(PHASES)}")
        outer = self.current
        self.openings[name] += 1
        self._switch_to(name)
        try:
            yield
        finally:
            self._switch_to(outer)

    def add(self, seconds: Mapping[str, float]) -> None:
        """Count time from before this ledger: a resumed run's `seconds()`, or the process's start-up."""
        for name, spent in seconds.items():
            self._seconds[name] += spent

    def seconds(self) -> dict[str, float]:
        """Return the seconds by phase up to now, the open phase included."""
        seconds = dict(self._seconds)
        seconds[self.current] += self.clock() - self._since
        return seconds

    def metrics(self) -> dict[str, float]:
        seconds = self.seconds()
        seconds["total"] = sum(seconds.values())
        return {f"time/{name}_s": spent for name, spent in seconds.items()}

    def _switch_to(self, name: str) -> None:
        now = self.clock()
        self._seconds[self.current] += now - self._since
        self.current = name
        self._since = now
