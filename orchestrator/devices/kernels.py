"""Which CPU kernels TensorFlow uses. It decides when it is imported, and the choice changes a run's bits."""

import os
import platform
import sys

import numpy as np

ONEDNN, EIGEN = "oneDNN", "Eigen"
_SWITCH = "TF_ENABLE_ONEDNN_OPTS"
_has_chosen = False


def choose_kernels(recorded: str | None = None) -> None:
    """Those of the run being resumed, or else oneDNN's. The user's own setting stands.

    TensorFlow turns oneDNN on only for processors with AVX-512, but it is quicker with AVX2 too.
    """
    global _has_chosen
    is_settled = recorded is None if _has_chosen else _SWITCH in os.environ
    if is_settled or "tensorflow" in sys.modules:
        return
    _has_chosen = True
    if recorded in (ONEDNN, EIGEN):
        os.environ[_SWITCH] = "1" if recorded == ONEDNN else "0"
    elif recorded is None and _suits_onednn():
        os.environ[_SWITCH] = "1"
    else:  # TensorFlow decides, as it did for a run that recorded none
        os.environ.pop(_SWITCH, None)


def kernels_in_use() -> str:
    from tensorflow.python.util import _pywrap_util_port

    return ONEDNN if _pywrap_util_port.IsMklEnabled() else EIGEN


def vector_units() -> list[str]:
    return list(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))


def _suits_onednn() -> bool:
    has_avx2 = bool({"AVX2", "X86_V3"} & set(vector_units()))  # NumPy 2.4 names levels instead
    return (sys.platform, platform.machine()) == ("linux", "x86_64") and has_avx2
