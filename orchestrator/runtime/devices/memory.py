"""A GPU's memory: what a share of a card may allocate, and the errors that say it has run out."""

import math
import os
import re

from orchestrator.errors import UserError
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.terminal import byte_size

MIB = 2**20
# What TensorFlow leaves outside its allocator for CUDA and its libraries, by major compute capability.
_OUTSIDE_MIB = {6: 500, 7: 1050, 8: 1536, 9: 1800}
_OUTSIDE_SETTING = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"  # TensorFlow's own way to change that
_SMALLEST_CAP = 256 * MIB

# How a failed allocation reads when it does not arrive as a ResourceExhaustedError.
_FAILED_ALLOCATION = re.compile(
    "|".join(
        [
            "Dst tensor is not initialized",  # a copy to the device
            "Failed to call (Do|Then)Rnn(Forward|Backward)",  # cuDNN's reserve space
            "No algorithm worked",  # no convolution had room for its workspace
            "(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory",
            "OOM when allocating|[Oo]ut of memory",
        ]
    )
)


def memory_cap(gpu: Gpu, share: float) -> int | None:
    """Bytes for the allocator of a run with this share of a card. None for a whole card, or an unknown size.

    Raises `UserError` if CUDA's own needs leave the share too little to train in.
    """
    if share >= 1 or not gpu.total_bytes:
        return None
    allowed, outside = int(gpu.total_bytes * share), _outside_allocator(gpu)
    if allowed - outside >= _SMALLEST_CAP:
        return allowed - outside
    least = min(1, math.ceil(100 * (outside + _SMALLEST_CAP) / gpu.total_bytes) / 100)
    raise UserError(
        f"device.gpus={share:g} is {byte_size(allowed)} of {gpu}, and each process needs "
        f"{byte_size(outside)} there for the GPU's libraries alone.\nPass at least device.gpus={least:g}."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is one of the errors with which TensorFlow reports that a device's memory ran out."""
    from tensorflow import errors

    if isinstance(error, errors.ResourceExhaustedError):
        return True
    kinds = errors.InternalError, errors.NotFoundError, errors.UnknownError
    return isinstance(error, kinds) and bool(_FAILED_ALLOCATION.search(error.message))


def failed_allocation(error: BaseException) -> str:
    """TensorFlow's own words, to be shown: a few of those errors can have another cause."""
    lines = str(error).strip().splitlines() or [""]
    return next(filter(_FAILED_ALLOCATION.search, lines), lines[-1]).strip()[:200]


def _outside_allocator(gpu: Gpu) -> int:
    if (setting := os.environ.get(_OUTSIDE_SETTING, "")).isdecimal() and int(setting):
        return int(setting) * MIB
    oldest, newest = min(_OUTSIDE_MIB), max(_OUTSIDE_MIB)
    major = gpu.capability[0] if gpu.capability else newest
    return _OUTSIDE_MIB[min(max(major, oldest), newest)] * MIB
