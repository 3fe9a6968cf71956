"""Why TensorFlow sees no GPU or cannot start on one, and what to do about it."""

import importlib.metadata
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError, causes_of
from orchestrator.runtime.cluster import slurm
from orchestrator.runtime.devices import discovery, nvidia
from orchestrator.runtime.devices.budget import text_of

PCI_DEVICES = Path("/sys/bus/pci/devices")
_BACKENDS_BY_VENDOR = {"0x10de": "CUDA", "0x1002": "ROCm"}


@dataclass(frozen=True)
class DeviceAdvice:
    cause: str
    fix: str
    has_gpu: bool = True  # False when there is nothing worth mending

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"


NO_VIRTUAL_MEMORY = DeviceAdvice(
    "This TensorFlow needs CUDA's virtual memory management, and the GPU lacks it, as some vGPUs do.",
    "Use a whole card or a vGPU profile that has it, or pass device=cpu.",
)


def why_no_gpu(build: Mapping[str, Any], log: str = "") -> DeviceAdvice:
    """Explain why TensorFlow sees no GPU, from its build information and what it logged as it looked."""
    if sys.platform == "win32":
        return DeviceAdvice(
            "TensorFlow's GPU support on native Windows, DirectML's too, ended with release 2.10.",
            "Install WSL2 and run orchestrator inside it.",
            has_gpu=nvidia.driver() is not None,
        )
    if sys.platform == "darwin" and platform.machine() == "arm64":
        state = "did not load" if discovery.is_installed("tensorflow-metal") else "is not installed"
        return DeviceAdvice(
            f"Apple's GPU needs the tensorflow-metal plug-in, which {state}.",
            "Its release 1.2 fails with TensorFlow 2.20 and later. Until a newer one, use device=cpu.",
        )
    on_bus = _backends_on_bus()
    cards = discovery.all_cards()
    backends = {card.backend for card in cards}
    usable_backend = "ROCm" if build.get("is_rocm_build") else "CUDA"
    sees_none = not discovery.visible_gpus()
    if sees_none and slurm.has_no_gpus():
        fix = "Ask for one with --gpus-per-node=1, or pass device=cpu."
        return DeviceAdvice(f"Slurm job {slurm.job()} has no GPU on this node.", fix, has_gpu=False)
    if sees_none and usable_backend in backends and (masks := discovery.user_masks()):
        return DeviceAdvice(
            f"{' '.join(masks)} hides every GPU.", "Unset it, or name a GPU in it.", has_gpu=False
        )
    if "CUDA" in backends | on_bus:
        return _nvidia_advice(build, log)
    if "ROCm" in backends | on_bus:
        if build.get("is_rocm_build"):
            return DeviceAdvice(
                f"TensorFlow could not start ROCm{_missing_libraries(log)}.",
                "Install the ROCm release that tensorflow-rocm was built for, and join the render group.",
            )
        return DeviceAdvice(
            "There is an AMD GPU, and this TensorFlow was not built for ROCm.",
            "Install ROCm, and tensorflow-rocm from AMD in place of tensorflow.",
            has_gpu=not (cards and all(card.integrated for card in cards)),
        )
    return DeviceAdvice(
        "This machine has no GPU.",
        "Pass device=cpu. In a container, start it with access to the GPUs.",
        has_gpu=False,
    )


def why_start_failed(message: str) -> DeviceAdvice | None:
    """Explain the error with which TensorFlow failed to start on a GPU that it sees, if it is a known one."""
    if "does not support CUDA Virtual Memory Management" in message:
        return NO_VIRTUAL_MEMORY
    return None


def is_start_failure(message: str) -> bool:
    """Tell whether a run's error says that its GPU cannot start, as that of any other run there would."""
    return NO_VIRTUAL_MEMORY.cause in message


def raise_if_start_failed(error: BaseException) -> None:
    """Raise a `UserError` with the cause and the fix, if this error is a known failure to start on a GPU."""
    for cause in causes_of(error):
        if advice := why_start_failed(str(cause)):
            raise UserError(str(advice)) from None


def cuda_version(build: Mapping[str, Any]) -> str | None:
    """Return the version that TensorFlow was built for. Recent builds name it only in what they require."""
    if "cuda_version" in build:
        return str(build["cuda_version"])
    with suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("tensorflow") or []:
            if match := re.match(r"nvidia-cuda-runtime.*>=(\d+\.\d+)", requirement):
                return match[1]
    return None


def _nvidia_advice(build: Mapping[str, Any], log: str) -> DeviceAdvice:
    driver = nvidia.driver()
    if driver is None:
        return DeviceAdvice(
            "There is an NVIDIA GPU, and its driver does not answer.",
            "Install NVIDIA's driver, or restart if it was just updated, until `nvidia-smi` works.",
        )
    if not build.get("is_cuda_build"):
        return DeviceAdvice(
            "There is an NVIDIA GPU, and this TensorFlow was not built for CUDA.",
            "Uninstall it, then run: pip install 'tensorflow[and-cuda]'",
        )
    # A driver runs any CUDA release of its own major version or an earlier one.
    version = cuda_version(build)
    major = int((version or "0").partition(".")[0])
    if driver.cuda[0] < major:
        return DeviceAdvice(
            f"The NVIDIA driver {driver.version} runs CUDA up to {driver.cuda[0]}.{driver.cuda[1]}, "
            f"and this TensorFlow was built for CUDA {version}.",
            f"Update the driver to one for CUDA {major}. Under WSL2, update the driver in Windows.",
        )
    return DeviceAdvice(
        f"There is an NVIDIA GPU, and TensorFlow could not load the CUDA libraries{_missing_libraries(log)}.",
        "Run: pip install 'tensorflow[and-cuda]'",
    )


def _missing_libraries(log: str) -> str:
    names = dict.fromkeys(re.findall(r"Could not load dynamic library '([^']+)'", log))
    if not names:
        return ""
    return f" (missing: {', '.join(names)})"


def _backends_on_bus() -> set[str | None]:
    """Return the back ends of the graphics cards on the bus, with a driver or without."""
    displays = (device for device in PCI_DEVICES.glob("*") if text_of(device / "class").startswith("0x03"))
    return {_BACKENDS_BY_VENDOR.get(text_of(device / "vendor").strip()) for device in displays}
