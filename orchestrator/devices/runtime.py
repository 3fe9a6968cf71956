"""Start TensorFlow's runtime. Its devices and threads are then fixed for the life of the process."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.devices.gpu import Gpu
from orchestrator.terminal import warn

# What a process takes on a card outside TensorFlow's allocator: its CUDA context and the kernels.
CONTEXT_BYTES = 512 * 2**20


@dataclass
class ProcessState:
    """What was decided for TensorFlow's runtime, and so holds for every run in this process."""

    started_with: list[Gpu] | None = None  # None unless `use_device` started the runtime
    gpus_hidden: bool = False
    assigned: list[str] | None = None  # in a sweep's worker, the GPUs that Ray gave it
    owns_onednn_switch: bool = False  # we set the variable, and the user did not
    recorded_kernels: str | None = None  # those of the run being resumed
    is_without_ynnpack: bool = False


state = ProcessState()


def has_started() -> bool:
    if "tensorflow" not in sys.modules:
        return False
    from orchestrator.compat.tensorflow import runtime_has_started

    return runtime_has_started()


def gpu_names(tf: Any) -> list[str]:
    return [
        tf.config.experimental.get_device_details(device).get("device_name", device.name)
        for device in tf.config.list_physical_devices("GPU")
    ]


def start(tf: Any, gpus: Sequence[Gpu], share: float, threads: int, cpu_replicas: int) -> None:
    physical = tf.config.list_physical_devices("GPU")
    # No mask has narrowed a plug-in's devices, nor those of a TensorFlow that had listed them earlier.
    if len(physical) != len(gpus):
        physical = [physical[gpu.index] for gpu in gpus]
    tf.config.set_visible_devices(physical, "GPU")
    for device, gpu in zip(physical, gpus, strict=True):
        _limit_memory(tf, device, gpu, share)
    if cpu_replicas > 1:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        )
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    # With more than one thread a device, the order in which AddN sums varies, and with it the bits.
    tf.config.threading.set_inter_op_parallelism_threads(max(cpu_replicas, len(gpus)))
    tf.config.list_logical_devices()


def memory_cap(total_bytes: int, share: float) -> int:
    """Bytes for the allocator of a run with this share of a card."""
    allowed = int(total_bytes * share)
    return max(allowed - CONTEXT_BYTES, allowed // 2)


def _limit_memory(tf: Any, device: Any, gpu: Gpu, share: float) -> None:
    if share < 1 and gpu.total_bytes:
        cap = tf.config.LogicalDeviceConfiguration(memory_limit=memory_cap(gpu.total_bytes, share) // 2**20)
        tf.config.set_logical_device_configuration(device, [cap])
        return
    if share < 1:
        warn(f"the memory of {gpu} is not known, so device.gpus={share} does not cap it.")
    with suppress(ValueError):  # the user has configured this device
        tf.config.experimental.set_memory_growth(device, True)
