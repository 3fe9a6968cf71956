"""Start TensorFlow's runtime. Its devices, threads and CPU kernels are then fixed for the whole process."""

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.compat import features
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.devices.advice import raise_if_start_failed
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.memory import MIB, memory_cap
from orchestrator.terminal import note, warn

# The choice of CPU kernels changes a run's bits, so a run records it in these words.
ONEDNN, EIGEN, WITHOUT_YNNPACK = "oneDNN", "Eigen", " without YNNPACK"
_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
# XLA aborts the process on a flag that it does not know, so each release of TensorFlow has to be tried.
_NO_YNNPACK_FLAGS = {"2.22": "--xla_cpu_experimental_ynn_fusion_type="}
_OVERLAPPING_OPERATIONS = 2


@dataclass
class ProcessState:
    """What was decided for TensorFlow's runtime, and so holds for every run in this process."""

    started_with: list[Gpu] | None = None  # None unless `use_device` started the runtime
    gpus_hidden: bool = False
    assigned: list[str] | None = None  # in a sweep's worker, the GPUs that Ray gave it
    owns_onednn_switch: bool = False  # we set the variable, and the user did not
    recorded_kernels: str | None = None  # those of the run being resumed
    assigned_kernels: str | None = None  # in a sweep's worker, those that it was started for
    is_without_ynnpack: bool = False
    ordered_sums: bool = False  # whether the open run adds in a fixed order
    skips_rows: bool = False  # whether its Adam may leave out an embedding's unused rows
    may_overlap: bool = False  # whether a runtime that starts now may run independent operations at once
    overlaps: bool = False  # we have told it to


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
        if memory_cap(gpu, share) is None:
            with suppress(ValueError):  # the user has configured this device
                tf.config.experimental.set_memory_growth(device, True)
        if share < 1:
            cap_memory(tf, device, gpu, share)
    if cpu_replicas > 1:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        )
    set_threads(tf, threads, devices=max(cpu_replicas, len(gpus)), has_gpu=bool(gpus))
    try:
        tf.config.list_logical_devices()
    except RuntimeError as error:
        raise_if_start_failed(error)
        raise
    after_start(tf, chooses_kernels=not gpus)


def set_threads(tf: Any, threads: int, devices: int = 1, has_gpu: bool = False) -> None:
    """Call before the runtime starts. `threads` share each operation.

    A device runs one operation at a time, unless the run's sums are in a fixed order. Then the bits are the
    same either way. A sweep's worker never overlaps them, since its next trial may not order its sums.
    """
    if not has_started():
        state.overlaps = state.may_overlap and threads > 1 and not has_gpu and state.assigned is None
        state.overlaps = state.overlaps and features.ORDERED_SUMS.is_usable()
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(
        _OVERLAPPING_OPERATIONS if state.overlaps else devices
    )


def after_start(tf: Any, *, chooses_kernels: bool) -> None:
    """Call once the runtime has started, whoever started it. XLA's CPU kernels can be chosen only once."""
    if chooses_kernels:
        choose_xla_kernels(tf)
    if 0 < tf.config.threading.get_inter_op_parallelism_threads() <= _OVERLAPPING_OPERATIONS:
        from orchestrator.compat.tensorflow import allow_nested_functions

        allow_nested_functions()


def cap_memory(tf: Any, device: Any, gpu: Gpu, share: float) -> None:
    """Limit a physical device to a share of its card. The user's own limits shrink to fit within that."""
    cap = memory_cap(gpu, share)
    if cap is None:
        warn(f"the memory of {gpu} is not known, so device.gpus={share} does not cap it.")
        return
    most = cap // MIB
    parts = list(tf.config.get_logical_device_configuration(device) or ())
    if not parts:
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=most)]
    elif (asked := sum(part.memory_limit for part in parts)) > most:
        note(f"device.gpus={share:g} allows {most:,} MiB on {gpu}, of the {asked:,.0f} that are asked for.")
        limits = [part.memory_limit * most // asked for part in parts]
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=limit) for limit in limits]
    tf.config.set_logical_device_configuration(device, parts)


def choose_kernels(recorded: str | None = None) -> None:
    """Use the kernels that a resumed run recorded, or else oneDNN's, unless the user has set the switch.

    TensorFlow reads this when it is imported. Left alone, it uses oneDNN only on the newest processors.
    """
    state.recorded_kernels = recorded = recorded or state.recorded_kernels
    if "tensorflow" in sys.modules or (_SWITCH in os.environ and not state.owns_onednn_switch):
        return
    state.owns_onednn_switch = True
    if recorded and recorded.startswith((ONEDNN, EIGEN)):
        os.environ[_SWITCH] = "1" if recorded.startswith(ONEDNN) else "0"
    elif recorded is None and _is_linux_with_avx2():
        os.environ[_SWITCH] = "1"
    else:  # TensorFlow decides, as it did for a run that recorded none
        os.environ.pop(_SWITCH, None)


def choose_xla_kernels(tf: Any) -> None:
    """Call as the runtime starts. It turns YNNPACK off without AVX-512, where it slows small batches."""
    flags = _NO_YNNPACK_FLAGS.get(".".join(tf.__version__.split(".")[:2]))
    recorded = state.recorded_kernels
    is_wanted = recorded.endswith(WITHOUT_YNNPACK) if recorded else has_only_avx2()
    if flags and is_wanted and "XLA_FLAGS" not in os.environ:
        # XLA reads its flags at its first compilation. No other program should inherit them.
        with environment({"XLA_FLAGS": flags}):
            tf.function(tf.negative, autograph=False, jit_compile=True)(tf.zeros(1))
        state.is_without_ynnpack = True


def kernels_in_use() -> str:
    from orchestrator.compat.tensorflow import uses_onednn

    library = {True: ONEDNN, False: EIGEN, None: "TensorFlow's choice"}[uses_onednn()]
    return library + WITHOUT_YNNPACK * state.is_without_ynnpack


def hardware(cards: Sequence[Gpu]) -> str:
    """What a process computes on, as far as that decides its bits."""
    return ", ".join(card.name for card in cards) or " ".join([platform.machine(), *vector_units()])


def vector_units() -> list[str]:
    return list(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))


def has_only_avx2() -> bool:
    return _is_linux_with_avx2() and not {"AVX512F", "X86_V4"} & set(vector_units())


def _is_linux_with_avx2() -> bool:
    has_avx2 = bool({"AVX2", "X86_V3"} & set(vector_units()))  # NumPy 2.4 names levels instead
    return (sys.platform, platform.machine()) == ("linux", "x86_64") and has_avx2
