"""Whether a run's steps add in a fixed order. That changes the bits, so a run keeps its choice.

TensorFlow's own sums repeat only while a device runs one operation at a time. Ordered sums let a CPU run
independent operations at once, and come with quicker gradients for convolutions.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from orchestrator.runtime.devices.process_state import Arithmetic, state


@contextlib.contextmanager
def sums_in_force(ordered_sums: bool, skips_rows: bool = False, may_overlap: bool = False) -> Iterator[None]:
    """Apply this `Arithmetic` to what is traced and run in the block, which may also import TensorFlow."""
    try:
        with state.using(Arithmetic(ordered_sums, skips_rows, may_overlap)):
            wrapt.register_post_import_hook(apply_sums, "tensorflow")
            yield
    finally:
        if "tensorflow" in sys.modules:
            apply_sums(None)


def has_ordered_sums() -> bool:
    return state.arithmetic.ordered_sums


def apply_sums(_tf: Any) -> None:
    """Configure TensorFlow's sums. Call it again after the user's code, which may set Grappler's options."""
    from orchestrator.compat.tensorflow_sums import order_sums

    order_sums(has_ordered_sums())
