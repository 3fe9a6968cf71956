"""Start TensorFlow's runtime. Its devices, threads and CPU kernels are then fixed for the whole process."""

import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import UserError
from orchestrator.runtime.devices.advice import raise_if_start_failed, why_no_gpu
from orchestrator.runtime.devices.cpu import vector_units
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.memory import cap_memory, memory_cap
from orchestrator.runtime.devices.process_state import EIGEN, ONEDNN, WITHOUT_YNNPACK, state

_OVERLAPPING_OPERATIONS = 2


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


def start(tf: Any, gpus: Sequence[Gpu], threads: int, share: float = 1, cpu_replicas: int = 1) -> None:
    """Start the runtime with a share of each of these cards.

    Raises:
        UserError: TensorFlow does not see the cards, or cannot start on them.
    """
    physical = tf.config.list_physical_devices("GPU")
    if len(physical) < len(gpus):
        advice = why_no_gpu(tf.sysconfig.get_build_info())
        raise UserError(f"This run was given a GPU. {advice}\nTo train without one, pass device=cpu.")
    # No mask has narrowed a plug-in's devices, nor those of a TensorFlow that had listed them earlier.
    if len(physical) > len(gpus):
        physical = [physical[gpu.index] for gpu in gpus]
    tf.config.set_visible_devices(physical, "GPU")
    for device, gpu in zip(physical, gpus, strict=True):
        if memory_cap(gpu, share) is None:
            with suppress(ValueError):  # the user has configured this device
                tf.config.experimental.set_memory_growth(device, True)
        if share < 1:
            cap_memory(tf, device, gpu, share)
    if cpu_replicas > 1:
        [cpu] = tf.config.list_physical_devices("CPU")
        replicas = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(cpu, replicas)
    set_threads(tf, threads, devices=max(cpu_replicas, len(gpus)), has_gpu=bool(gpus))
    try:
        tf.config.list_logical_devices()
    except RuntimeError as error:
        raise_if_start_failed(error)
        raise
    after_start(tf, chooses_kernels=not gpus)


def set_threads(tf: Any, threads: int, devices: int = 1, has_gpu: bool = False) -> None:
    """Have `threads` share each operation. Call this before the runtime starts.

    A device runs one operation at a time, unless the run's sums are in a fixed order. Then the bits are the
    same either way.
    """
    if not has_started():
        state.choose_overlap(is_useful=threads > 1 and not has_gpu)
    operations = _OVERLAPPING_OPERATIONS if state.overlaps else devices
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(operations)


def after_start(tf: Any, *, chooses_kernels: bool) -> None:
    """Finish setting up a runtime, whoever started it. XLA's CPU kernels can be chosen only once."""
    if chooses_kernels:
        state.choose_xla_kernels(tf)
    if 0 < tf.config.threading.get_inter_op_parallelism_threads() <= _OVERLAPPING_OPERATIONS:
        from orchestrator.compat.tensorflow import allow_nested_functions

        allow_nested_functions()


def kernels_in_use() -> str:
    from orchestrator.compat.tensorflow import uses_onednn

    library = {True: ONEDNN, False: EIGEN, None: "TensorFlow's choice"}[uses_onednn()]
    if state.is_without_ynnpack:
        return library + WITHOUT_YNNPACK
    return library


def hardware(cards: Sequence[Gpu]) -> str:
    """Name what a process computes on, as far as that decides its bits."""
    if cards:
        return ", ".join(card.name for card in cards)
    return " ".join([platform.machine(), *vector_units()])
