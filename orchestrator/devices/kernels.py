"""Which CPU kernels TensorFlow and XLA use. Each decides once in a process, and it changes a run's bits."""

import os
import platform
import sys
from typing import Any

import numpy as np

from orchestrator.cluster.environment import environment
from orchestrator.devices import runtime

ONEDNN, EIGEN, WITHOUT_YNNPACK = "oneDNN", "Eigen", " without YNNPACK"
_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
# XLA aborts the process on a flag that it does not know, so each release of TensorFlow has to be tried.
_NO_YNNPACK_FLAGS = {"2.22": "--xla_cpu_experimental_ynn_fusion_type="}


def choose_kernels(recorded: str | None = None) -> None:
    """Those of the run being resumed, or else oneDNN's. The user's own setting stands.

    TensorFlow reads this when it is imported. Left alone, it uses oneDNN only on the newest processors.
    """
    runtime.state.recorded_kernels = recorded = recorded or runtime.state.recorded_kernels
    if "tensorflow" in sys.modules or (_SWITCH in os.environ and not runtime.state.owns_onednn_switch):
        return
    runtime.state.owns_onednn_switch = True
    if recorded and recorded.startswith((ONEDNN, EIGEN)):
        os.environ[_SWITCH] = "1" if recorded.startswith(ONEDNN) else "0"
    elif recorded is None and _is_linux_with_avx2():
        os.environ[_SWITCH] = "1"
    else:  # TensorFlow decides, as it did for a run that recorded none
        os.environ.pop(_SWITCH, None)


def choose_xla_kernels(tf: Any) -> None:
    """For a runtime that has just started. Without AVX-512, YNNPACK is the slower for a small batch."""
    flags = _NO_YNNPACK_FLAGS.get(".".join(tf.__version__.split(".")[:2]))
    is_quicker = _is_linux_with_avx2() and not {"AVX512F", "X86_V4"} & set(vector_units())
    recorded = runtime.state.recorded_kernels
    is_wanted = recorded.endswith(WITHOUT_YNNPACK) if recorded else is_quicker
    if flags and is_wanted and "XLA_FLAGS" not in os.environ:
        # XLA reads its flags at its first compilation. No other program should inherit them.
        with environment({"XLA_FLAGS": flags}):
            tf.function(tf.negative, autograph=False, jit_compile=True)(tf.zeros(1))
        runtime.state.is_without_ynnpack = True


def kernels_in_use() -> str:
    from orchestrator.compat.tensorflow import uses_onednn

    library = ONEDNN if uses_onednn() else EIGEN
    return library + WITHOUT_YNNPACK * runtime.state.is_without_ynnpack


def vector_units() -> list[str]:
    return list(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))


def _is_linux_with_avx2() -> bool:
    has_avx2 = bool({"AVX2", "X86_V3"} & set(vector_units()))  # NumPy 2.4 names levels instead
    return (sys.platform, platform.machine()) == ("linux", "x86_64") and has_avx2
