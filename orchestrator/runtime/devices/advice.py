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
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}


@dataclass(frozen=True)
class Advice:
    cause: str
    fix: str
    has_gpu: bool = True  # False when there is nothing worth mending

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"


def why_no_gpu(build: Mapping[str, Any], log: str = "") -> Advice:
    """`build` is TensorFlow's build information, and `log` what it wrote while it looked for GPUs."""
    if sys.platform == "win32":
        return Advice(
            "TensorFlow's GPU support on native Windows, DirectML's too, ended with release 2.10.",
            "Install WSL2 and run orchestrator inside it.",
            has_gpu=nvidia.driver() is not None,
        )
    if sys.platform == "darwin" and platform.machine() == "arm64":
        state = "did not load" if discovery.is_installed("tensorflow-metal") else "is not installed"
        return Advice(
            f"Apple's GPU needs the tensorflow-metal plug-in, which {state}.",
            "Its release 1.2 fails with TensorFlow 2.20 and later. Until a newer one, use device=cpu.",
        )
    vendors = _hardware_vendors()
    cards = discovery.all_cards()
    backends = {card.backend for card in cards}
    usable_backend = "ROCm" if build.get("is_rocm_build") else "CUDA"
    if slurm.has_no_gpus() and not discovery.visible_gpus():
        fix = "Ask for one with --gpus-per-node=1, or pass device=cpu."
        return Advice(f"Slurm job {slurm.job()} has no GPU on this node.", fix, has_gpu=False)
    if usable_backend in backends and not discovery.visible_gpus() and (masks := discovery.user_masks()):
        return Advice(f"{' '.join(masks)} hides every GPU.", "Unset it, or name a GPU in it.", has_gpu=False)
    if "CUDA" in backends or "NVIDIA" in vendors:
        return _nvidia_advice(build, log)
    if "ROCm" in backends or "AMD" in vendors:
        if build.get("is_rocm_build"):
            return Advice(
                f"TensorFlow could not start ROCm{_missing_libraries(log)}.",
                "Install the ROCm release that tensorflow-rocm was built for, and join the render group.",
            )
        return Advice(
            "There is an AMD GPU, and this TensorFlow was not built for ROCm.",
            "Install ROCm, and tensorflow-rocm from AMD in place of tensorflow.",
            has_gpu=not cards or not all(card.integrated for card in cards),
        )
    return Advice(
        "This machine has no GPU.",
        "Pass device=cpu. In a container, start it with access to the GPUs.",
        has_gpu=False,
    )


def why_start_failed(message: str) -> Advice | None:
    """Explain the error with which TensorFlow failed to start on a GPU that it sees, if it is a known one."""
    if "does not support CUDA Virtual Memory Management" not in message:
        return None
    return Advice(
        "This TensorFlow needs CUDA's virtual memory management, and the GPU lacks it, as some vGPUs do.",
        "Use a whole card or a vGPU profile that has it, or pass device=cpu.",
    )


def raise_if_start_failed(error: BaseException) -> None:
    """Raise a `UserError` with the cause and the fix, if this error is a known failure to start on a GPU."""
    for cause in causes_of(error):
        if advice := why_start_failed(str(cause)):
            raise UserError(str(advice)) from None


def cuda_version(build: Mapping[str, Any]) -> str | None:
    """Recent builds leave this out of their build information, and name it only in what they require."""
    if "cuda_version" in build:
        return str(build["cuda_version"])
    with suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("tensorflow") or []:
            if match := re.match(r"nvidia-cuda-runtime.*>=(\d+\.\d+)", requirement):
                return match[1]
    return None


def _nvidia_advice(build: Mapping[str, Any], log: str) -> Advice:
    driver = nvidia.driver()
    if driver is None:
        return Advice(
            "There is an NVIDIA GPU, and its driver does not answer.",
            "Install NVIDIA's driver, or restart if it was just updated, until `nvidia-smi` works.",
        )
    if not build.get("is_cuda_build"):
        return Advice(
            "There is an NVIDIA GPU, and this TensorFlow was not built for CUDA.",
            "Uninstall it, then run: pip install 'tensorflow[and-cuda]'",
        )
    # A driver runs any CUDA release of its own major version or an earlier one.
    version = cuda_version(build)
    major = int((version or "0").partition(".")[0])
    if driver.cuda[0] < major:
        return Advice(
            f"The NVIDIA driver {driver.version} runs CUDA up to {driver.cuda[0]}.{driver.cuda[1]}, "
            f"and this TensorFlow was built for CUDA {version}.",
            f"Update the driver to one for CUDA {major}. Under WSL2, update the driver in Windows.",
        )
    return Advice(
        f"There is an NVIDIA GPU, and TensorFlow could not load the CUDA libraries{_missing_libraries(log)}.",
        "Run: pip install 'tensorflow[and-cuda]'",
    )


def _missing_libraries(log: str) -> str:
    names = dict.fromkeys(re.findall(r"Could not load dynamic library '([^']+)'", log))
    return f" (missing: {', '.join(names)})" if names else ""


def _hardware_vendors() -> set[str | None]:
    """The makers of the graphics cards on the bus, with a driver or without."""
    displays = (device for device in PCI_DEVICES.glob("*") if text_of(device / "class").startswith("0x03"))
    return {_VENDORS.get(text_of(device / "vendor").strip()) for device in displays}
