"""Whether TensorFlow was compiled for an NVIDIA card's generation: its compute capability."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.runtime.devices.advice import DeviceAdvice
from orchestrator.runtime.devices.budget import text_of
from orchestrator.runtime.devices.gpu import Gpu

Capability = Sequence[int]  # major and minor


def built_capabilities(build: Mapping[str, Any], include: Path) -> Sequence[Capability]:
    """Read them from TensorFlow's build information, or from its headers, where recent builds have them."""
    header = text_of(include / "third_party/gpus/cuda/cuda_config.h")
    defined = re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES(.*)", header)
    named = str(build.get("cuda_compute_capabilities") or defined)
    return sorted({divmod(int(digits), 10) for digits in re.findall(r"\d+", named)})


def mismatch(gpu: Gpu, built: Sequence[Capability]) -> DeviceAdvice | None:
    """Explain why a card cannot run the compiled kernels. Return None if it can, or if that is unknown."""
    if not gpu.capability or not built:
        return None
    major, minor = gpu.capability
    # Machine code runs within its own major version, from its minor version on.
    if any(each[0] == major and each[1] <= minor for each in built):
        return None
    cause = (
        f"{gpu} has compute capability {major}.{minor}, and this TensorFlow was built for {listed(built)}."
    )
    if all(tuple(each) < gpu.capability for each in built):
        return DeviceAdvice(
            f"{cause} The driver must compile each kernel on first use, which can take half an hour or fail.",
            "Install a TensorFlow built for this card. Until then, CUDA_CACHE_MAXSIZE=4294967296 keeps what "
            "the driver has compiled.",
        )
    return DeviceAdvice(f"{cause} Its kernels cannot run there.", "Use a newer card, or pass device=cpu.")


def listed(capabilities: Sequence[Capability]) -> str:
    return ", ".join(f"{major}.{minor}" for major, minor in capabilities)
