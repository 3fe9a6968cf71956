"""Say where `mixed_bfloat16` is likely to be quicker. It changes the result, so that is the user's choice."""

import contextlib
import re
from pathlib import Path
from typing import Any

from orchestrator.analysis.graph import nodes_of

CPU_INFO = Path("/proc/cpuinfo")
_LEAST_STEPS = 1000


def bfloat16_hint(step: Any, steps: int, how: str) -> str | None:
    """Suggest bfloat16 for a long run of float32 convolutions, if the CPU has it. Dense layers gain less."""
    import tensorflow as tf

    if steps < _LEAST_STEPS or tf.config.list_logical_devices("GPU") or not _cpu_has_bfloat16():
        return None
    nodes = nodes_of(step)
    if any(node.op in ("Conv2D", "Conv3D") and node.attr["T"].type == tf.float32 for node in nodes):
        return f"This processor computes in bfloat16, which makes convolutions quicker. To try it: {how}"
    return None


def _cpu_has_bfloat16() -> bool:
    with contextlib.suppress(OSError):
        return bool(re.search(r"\b(avx512|amx)_bf16\b", CPU_INFO.read_text()))
    return False
