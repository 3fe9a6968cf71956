"""AMD GPUs, from the files of the Linux kernel's driver."""

import platform
import re
from pathlib import Path

from orchestrator.runtime.devices.budget import numbers_in, text_of
from orchestrator.runtime.devices.gpu import Gpu, Usage

SYSTEM_CLASSES = Path("/sys/class")
_BUILT_INTO_CPUS = re.compile("gfx(90[29c]|103[3567]|1103|115[0-3])")


def cards() -> list[Gpu]:
    found: list[Gpu] = []
    nodes = SYSTEM_CLASSES.glob("kfd/kfd/topology/nodes/*/properties")
    for file in sorted(nodes, key=lambda file: int(file.parent.name)):
        words = text_of(file).split()
        properties = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        if properties.get("simd_count"):
            found.append(_card(len(found), properties))
    return found


def driver_version() -> str | None:
    """Return the version of AMD's own module, or the kernel's for the module that comes with Linux."""
    module = SYSTEM_CLASSES.parent / "module" / "amdgpu"
    if not module.exists():
        return None
    return text_of(module / "version").strip() or platform.release()


def usage(gpu: Gpu) -> Usage | None:
    device = _device_folder(gpu.identity.partition("-")[0])
    values = numbers_in(device / "gpu_busy_percent") + numbers_in(device / "mem_info_vram_used")
    if len(values) != 2:
        return None
    return Usage(*values)


def _card(index: int, properties: dict[str, int]) -> Gpu:
    version = properties.get("gfx_target_version", 0)
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    render_node = f"renderD{properties['drm_render_minor']}"
    device = _device_folder(render_node)
    total = sum(numbers_in(device / "mem_info_vram_total"))
    used = sum(numbers_in(device / "mem_info_vram_used"))
    return Gpu(
        "ROCm",
        index,
        name=text_of(device / "product_name").strip() or f"AMD {target}",
        identity=f"{render_node}-GPU-{properties.get('unique_id', 0):016x}",
        mask_entry=str(index),
        total_bytes=total or None,
        free_bytes=total - used if total else None,
        integrated=bool(_BUILT_INTO_CPUS.fullmatch(target)),
    )


def _device_folder(render_node: str) -> Path:
    return SYSTEM_CLASSES / "drm" / render_node / "device"
