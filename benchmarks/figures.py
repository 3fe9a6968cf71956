"""How the benchmarks state what they measured, and on what."""

import contextlib
import platform
import re
from pathlib import Path

import numpy as np

from orchestrator.devices.budget import usable_cores
from orchestrator.devices.runtime import vector_units


def spread(values: np.ndarray, form: str) -> str:
    """The median, with the least and the most."""
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"


def processor() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{usable_cores()} cores of {name} ({' '.join(vector_units())})"
