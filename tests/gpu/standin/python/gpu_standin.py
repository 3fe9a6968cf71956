"""The stand-in's Python side: it sets TensorFlow up, and reads this process's counts."""

import ctypes
import functools
import json
import os
from pathlib import Path

BUILT = Path(os.environ["STANDIN_BUILD"])


def counts() -> dict:
    """Return what this process has done on its cards so far, in the form of a file in STANDIN_REPORTS."""
    report = _standin().standin_report
    report.restype = ctypes.c_char_p
    return json.loads(report())


def prepare(tf) -> None:
    """Make the GPU kernels of the newly imported TensorFlow compute."""
    if os.environ.get("STANDIN_FAULT") == "no-cuda":
        return
    ctypes.CDLL(str(BUILT / "libtwins.so")).register_twins(_standin().standin_count_operation)
    # This pass rewrites convolutions to channels-first, which the CPU's kernels lack.
    tf.config.optimizer.set_experimental_options({"layout_optimizer": False})
    if os.environ.get("STANDIN_XLA") == "skip":
        _ignore_jit_compile()


def _ignore_jit_compile() -> None:
    """Run each `tf.function` as a plain graph, while its caller still believes that XLA compiled it."""
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

    create = Function.__init__

    @functools.wraps(create)
    def create_without_xla(self, *arguments, **options):
        if options.get("jit_compile"):
            options["jit_compile"] = False
        create(self, *arguments, **options)

    Function.__init__ = create_without_xla


@functools.cache
def _standin() -> ctypes.CDLL:
    return ctypes.CDLL(str(BUILT / "libstandin.so"))
