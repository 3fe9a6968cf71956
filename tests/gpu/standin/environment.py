"""The environment variables with which a process finds the stand-in's cards."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tests.gpu.standin.build import HERE, built_folder

MAX_CARDS = 8
CHOICES = {"STANDIN_XLA": ("compile", "skip"), "STANDIN_FAULT": ("no-cuda", "no-vmm", "bad-nccl")}
# Autotuning compares values and command buffers need CUDA graphs. The stand-in offers neither.
XLA_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="


def with_cards(count: int, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with `count` cards added. The STANDIN_* variables in it say what they are like."""
    _check(count, environment)
    built = built_folder()
    changed = dict(environment)
    changed["STANDIN_CARDS"] = str(count)
    changed["STANDIN_BUILD"] = str(built)
    changed["STANDIN_MAIL"] = str(built / "mail")

    libraries = built / "all"
    if environment.get("STANDIN_FAULT") == "no-cuda":
        libraries = built / "nvml-only"
    prepend(changed, "LD_LIBRARY_PATH", str(libraries))
    prepend(changed, "PYTHONPATH", str(HERE / "python"))

    prepend(changed, "XLA_FLAGS", XLA_FLAGS, separator=" ")
    if nvcc := _nvcc_folder():
        prepend(changed, "XLA_FLAGS", f"--xla_gpu_cuda_data_dir={nvcc}", separator=" ")

    if environment.get("STANDIN_REPORTS"):
        reports = Path(environment["STANDIN_REPORTS"]).resolve()  # a child may change its folder
        reports.mkdir(parents=True, exist_ok=True)
        changed["STANDIN_REPORTS"] = str(reports)
    return changed


def prepend(environment: dict[str, str], name: str, entry: str, separator: str = os.pathsep) -> None:
    """Put `entry` first in the variable `name`, which holds a list."""
    if environment.get(name):
        environment[name] = entry + separator + environment[name]
    else:
        environment[name] = entry


def _check(count: int, environment: Mapping[str, str]) -> None:
    if not 1 <= count <= MAX_CARDS:
        raise ValueError(f"The stand-in has 1 to {MAX_CARDS} cards, not {count}.")
    for name, choices in CHOICES.items():
        if environment.get(name) and environment[name] not in choices:
            raise ValueError(f"{name} is one of {', '.join(choices)}, not {environment[name]!r}.")
    memory = environment.get("STANDIN_MEMORY_MB")
    if memory and not (memory.isdecimal() and int(memory) > 0):
        raise ValueError(f"STANDIN_MEMORY_MB is a whole number above 0, not {memory!r}.")


def _nvcc_folder() -> Path | None:
    """Return the folder of the package with XLA's ptxas and libdevice, if it is installed."""
    for entry in sys.path:
        folder = Path(entry, "nvidia/cuda_nvcc").resolve()
        if (folder / "bin/ptxas").exists():
            return folder
    return None
