"""NVIDIA GPUs, through NVML. It sees every card, whatever the mask, and starts no CUDA context."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pynvml

from orchestrator.runtime.devices.gpu import Gpu, Usage

_SHARES_MAIN_MEMORY = re.compile(r"Tegra|Xavier|Orin|Thor|GB10\b")


@dataclass(frozen=True)
class NvidiaDriver:
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs


def driver() -> NvidiaDriver | None:
    with suppress(pynvml.NVMLError), _nvml():
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return NvidiaDriver(pynvml.nvmlSystemGetDriverVersion(), divmod(cuda // 10, 100))
    return None


def cards() -> list[Gpu]:
    found = []
    with suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            # One card that has fallen off the bus must not hide the others.
            with suppress(pynvml.NVMLError):
                found.append(_card(index))
    return found


def usage(gpu: Gpu) -> Usage | None:
    with suppress(pynvml.NVMLError), _nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.identity)
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        # The first version counts what the driver reserves, which nvidia-smi leaves out.
        return Usage(busy, pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used)
    return None


def _card(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    name = pynvml.nvmlDeviceGetName(handle)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    # Masked by UUID, since CUDA and NVML may number the cards differently.
    card = Gpu("CUDA", index, name, uuid, uuid, integrated=bool(_SHARES_MAIN_MEMORY.search(name)))
    with suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        card = replace(card, total_bytes=memory.total, free_bytes=memory.free)
    with suppress(pynvml.NVMLError):
        card = replace(card, capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
    return card


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()
