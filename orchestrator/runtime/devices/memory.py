"""A GPU's memory: what a share of a card may allocate, and the errors that say it has run out."""

import math
import os
import re
from typing import Any

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.terminal import byte_size, note, warn

MIB = 2**20
# What TensorFlow leaves outside its allocator for CUDA and its libraries, by major compute capability.
_OUTSIDE_MIB = {6: 500, 7: 1050, 8: 1536, 9: 1800}
_OUTSIDE_SETTING = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"  # TensorFlow's own way to change that
_SMALLEST_CAP = 256 * MIB

# How a failed allocation reads when it does not arrive as a ResourceExhaustedError.
_FAILED_ALLOCATION = re.compile(
    "Dst tensor is not initialized"  # a copy to the device
    "|Failed to call (Do|Then)Rnn(Forward|Backward)"  # cuDNN's reserve space
    "|No algorithm worked"  # no convolution had room for its workspace
    "|(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED"
    "|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    "|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory"
    "|OOM when allocating|[Oo]ut of memory"
)


def card_share(settings: DeviceSettings) -> float:
    return min(settings.gpus or 1, 1)


def memory_cap(gpu: Gpu, share: float) -> int | None:
    """Return the allocator's bytes for a share of a card, or None for a whole card or one of unknown size.

    Raises `UserError` if CUDA's own needs leave the share too little to train in.
    """
    if share >= 1 or not gpu.total_bytes:
        return None
    allowed = int(gpu.total_bytes * share)
    outside = _outside_allocator(gpu)
    if allowed - outside >= _SMALLEST_CAP:
        return allowed - outside
    least = min(1, math.ceil(100 * (outside + _SMALLEST_CAP) / gpu.total_bytes) / 100)
    raise UserError(
        f"device.gpus={share:g} is {byte_size(allowed)} of {gpu}, and each process needs "
        f"{byte_size(outside)} there for the GPU's libraries alone.\nPass at least device.gpus={least:g}."
    )


def cap_memory(tf: Any, device: Any, gpu: Gpu, share: float) -> None:
    """Limit a physical device to a share of its card. The user's own limits shrink to fit within that."""
    cap = memory_cap(gpu, share)
    if cap is None:
        warn(f"the memory of {gpu} is not known, so device.gpus={share} does not cap it.")
        return
    most = cap // MIB
    parts = tf.config.get_logical_device_configuration(device) or ()
    limits = [part.memory_limit for part in parts] or [most]
    asked = sum(limits)
    if asked > most:
        note(f"device.gpus={share:g} allows {most:,} MiB on {gpu}, of the {asked:,.0f} that are asked for.")
        limits = [limit * most // asked for limit in limits]
    if asked > most or not parts:
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=limit) for limit in limits]
        tf.config.set_logical_device_configuration(device, parts)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether this is one of the errors with which TensorFlow reports that a device's memory ran out."""
    from tensorflow import errors

    if isinstance(error, errors.ResourceExhaustedError):
        return True
    kinds = errors.InternalError, errors.NotFoundError, errors.UnknownError
    return isinstance(error, kinds) and bool(_FAILED_ALLOCATION.search(error.message))


def failed_allocation(error: BaseException) -> str:
    """Return TensorFlow's own words, to be shown, since a few of those errors can have another cause."""
    lines = str(error).strip().splitlines() or [""]
    return next(filter(_FAILED_ALLOCATION.search, lines), lines[-1]).strip()[:200]


def _outside_allocator(gpu: Gpu) -> int:
    setting = os.environ.get(_OUTSIDE_SETTING, "")
    if setting.isdecimal() and int(setting):
        return int(setting) * MIB
    for major, mib in _OUTSIDE_MIB.items():
        if gpu.capability and gpu.capability[0] <= major:
            return mib * MIB
    return max(_OUTSIDE_MIB.values()) * MIB
