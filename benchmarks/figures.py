"""How the benchmarks state what they measured, and on what."""

import contextlib
import platform
import re
import statistics
from collections.abc import Collection
from pathlib import Path

from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.runtime import vector_units


def spread(values: Collection[float], form: str) -> str:
    """Format the median, with the least and the most."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def processor() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{usable_cores()} cores of {name} ({' '.join(vector_units())})"
