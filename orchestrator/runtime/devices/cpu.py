"""The processor's vector units, which decide the quickest CPU kernels."""

import platform
import sys

import numpy as np


def vector_units() -> list[str]:
    return np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])


def is_linux_with_avx2() -> bool:
    has_avx2 = bool({"AVX2", "X86_V3"} & set(vector_units()))  # NumPy 2.4 names levels instead
    return has_avx2 and sys.platform == "linux" and platform.machine() == "x86_64"


def has_only_avx2() -> bool:
    return is_linux_with_avx2() and not {"AVX512F", "X86_V4"} & set(vector_units())
