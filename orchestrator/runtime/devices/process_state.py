"""What holds for a whole process: its GPUs, its CPU kernels, and the arithmetic of its open run.

Nothing here imports TensorFlow, since most of it is decided before that import.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.compat import features
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.devices.cpu import has_only_avx2, is_linux_with_avx2
from orchestrator.runtime.devices.gpu import Gpu

# The choice of CPU kernels changes a run's bits, so a run records it in these words.
ONEDNN = "oneDNN"
EIGEN = "Eigen"
WITHOUT_YNNPACK = " without YNNPACK"

_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
# XLA aborts the process on a flag that it does not know, so each release of TensorFlow has to be tried.
_TRIED_RELEASE = "2.22."
_NO_YNNPACK_FLAG = "--xla_cpu_experimental_ynn_fusion_type="


@dataclass(frozen=True)
class Arithmetic:
    """The choices of the open run that decide how its steps compute."""

    ordered_sums: bool = False  # sums are added in a fixed order
    skips_rows: bool = False  # Adam may leave out an embedding's unused rows
    may_overlap: bool = False  # a runtime that starts now may run independent operations at once


@dataclass
class ProcessState:
    """The owner of the process's decisions. Others read its fields, and only its methods change them."""

    assigned: list[str] | None = None  # the GPUs that Ray gave this process, if it is a worker
    started_with: list[Gpu] | None = None  # None unless `use_device` started the runtime
    gpus_hidden: bool = False
    owns_onednn_switch: bool = False  # we set the variable, and the user did not
    recorded_kernels: str | None = None  # those of the run being resumed
    assigned_kernels: str | None = None  # those that a sweep's worker was started for
    is_without_ynnpack: bool = False
    overlaps: bool = False  # the runtime runs independent operations at once
    arithmetic: Arithmetic = Arithmetic()

    @property
    def is_worker(self) -> bool:
        """Return whether Ray has chosen this process's GPUs, which are then claimed already."""
        return self.assigned is not None

    def assign_gpus(self, gpu_ids: list[str] | None) -> None:
        self.assigned = gpu_ids

    def assigned_among(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if gpu.mask_entry in (self.assigned or ())]

    def note_start(self, cards: list[Gpu], gpus_hidden: bool) -> None:
        self.started_with = cards
        self.gpus_hidden = gpus_hidden

    @contextmanager
    def using(self, arithmetic: Arithmetic) -> Iterator[None]:
        before = self.arithmetic
        self.arithmetic = arithmetic
        try:
            yield
        finally:
            self.arithmetic = before

    def choose_overlap(self, is_useful: bool) -> None:
        """Decide, before the runtime starts, whether it will run independent operations at once.

        A sweep's worker never does, since its next trial may not order its sums.
        """
        is_allowed = self.arithmetic.may_overlap and not self.is_worker
        self.overlaps = is_useful and is_allowed and features.ORDERED_SUMS.is_usable()

    def assign_kernels(self, kernels: str | None, owns_switch: bool) -> None:
        """Tell a sweep's worker its kernels, and whether the driver, not the user, has set their switch."""
        self.assigned_kernels = kernels
        self.owns_onednn_switch = owns_switch

    def choose_kernels(self, recorded: str | None = None) -> None:
        """Use the kernels that a resumed run recorded, or else oneDNN's, unless the user has set the switch.

        TensorFlow reads this when it is imported. Left alone, it uses oneDNN only on the newest processors.
        """
        recorded = recorded or self.recorded_kernels
        self.recorded_kernels = recorded
        if "tensorflow" in sys.modules or (_SWITCH in os.environ and not self.owns_onednn_switch):
            return
        self.owns_onednn_switch = True
        if recorded is None and is_linux_with_avx2():
            recorded = ONEDNN
        if recorded and recorded.startswith(ONEDNN):
            os.environ[_SWITCH] = "1"
        elif recorded and recorded.startswith(EIGEN):
            os.environ[_SWITCH] = "0"
        else:  # TensorFlow decides, as it did for a run that recorded none
            os.environ.pop(_SWITCH, None)

    def choose_xla_kernels(self, tf: Any) -> None:
        """Turn YNNPACK off without AVX-512, where it slows small batches. Call this as the runtime starts."""
        if self.recorded_kernels:
            is_wanted = self.recorded_kernels.endswith(WITHOUT_YNNPACK)
        else:
            is_wanted = has_only_avx2()
        if is_wanted and tf.__version__.startswith(_TRIED_RELEASE) and "XLA_FLAGS" not in os.environ:
            # XLA reads its flags at its first compilation. No other program should inherit them.
            with environment({"XLA_FLAGS": _NO_YNNPACK_FLAG}):
                tf.function(tf.negative, autograph=False, jit_compile=True)(tf.zeros(1))
            self.is_without_ynnpack = True


state = ProcessState()
