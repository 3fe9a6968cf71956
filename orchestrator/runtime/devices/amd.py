"""AMD GPUs, from the files of the Linux kernel's driver."""

import platform
from pathlib import Path

from orchestrator.runtime.devices.budget import numbers_in, text_of
from orchestrator.runtime.devices.gpu import Gpu, Usage

SYSTEM_CLASSES = Path("/sys/class")
_BUILT_INTO_CPUS = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103"}
_BUILT_INTO_CPUS |= {"gfx1150", "gfx1151", "gfx1152", "gfx1153"}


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
    """AMD's own module has a version, and the one that comes with Linux has the kernel's."""
    module = SYSTEM_CLASSES.parent / "module" / "amdgpu"
    return (text_of(module / "version").strip() or platform.release()) if module.exists() else None


def usage(gpu: Gpu) -> Usage | None:
    device = _device_folder(gpu.identity.partition("-")[0])
    values = numbers_in(device / "gpu_busy_percent") + numbers_in(device / "mem_info_vram_used")
    return Usage(*values) if len(values) == 2 else None


def _card(index: int, properties: dict[str, int]) -> Gpu:
    version = properties.get("gfx_target_version", 0)
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    render_node = f"renderD{properties['drm_render_minor']}"
    device = _device_folder(render_node)
    [total] = numbers_in(device / "mem_info_vram_total") or [0]
    [used] = numbers_in(device / "mem_info_vram_used") or [0]
    return Gpu(
        "ROCm",
        index,
        name=text_of(device / "product_name").strip() or f"AMD {target}",
        identity=f"{render_node}-GPU-{properties.get('unique_id', 0):016x}",
        mask_entry=str(index),
        total_bytes=total or None,
        free_bytes=total - used if total else None,
        integrated=target in _BUILT_INTO_CPUS,
    )


def _device_folder(render_node: str) -> Path:
    return SYSTEM_CLASSES / "drm" / render_node / "device"
