"""Which CPU kernels TensorFlow uses. It decides when it is imported, and the choice changes a run's bits."""

import os
import platform
import sys

import numpy as np

ONEDNN, EIGEN = "oneDNN", "Eigen"
_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
_is_ours_to_set = False


def choose_kernels(recorded: str | None = None) -> None:
    """Those of the run being resumed, or else oneDNN's. The user's own setting stands.

    TensorFlow turns oneDNN on only for processors with AVX-512, but it is quicker with AVX2 too.
    """
    global _is_ours_to_set
    if "tensorflow" in sys.modules:
        return
    if recorded in (ONEDNN, EIGEN) and (_is_ours_to_set or _SWITCH not in os.environ):
        os.environ[_SWITCH] = "1" if recorded == ONEDNN else "0"
    elif _SWITCH not in os.environ and _suits_onednn():
        os.environ[_SWITCH], _is_ours_to_set = "1", True


def kernels_in_use() -> str:
    from tensorflow.python.util import _pywrap_util_port

    return ONEDNN if _pywrap_util_port.IsMklEnabled() else EIGEN


def vector_units() -> list[str]:
    return list(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))


def _suits_onednn() -> bool:
    has_avx2 = bool({"AVX2", "X86_V3"} & set(vector_units()))  # NumPy 2.4 names levels instead
    return (sys.platform, platform.machine()) == ("linux", "x86_64") and has_avx2
