"""The revision of the arithmetic that a run's steps use. It changes the bits, so a run keeps its own.

1. TensorFlow's own sums. They repeat only while a device runs one operation at a time.
2. Sums in a fixed order, which lets a CPU run independent operations at once, and quicker gradients for
   convolutions.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from orchestrator.devices.runtime import state

STOCK_SUMS, ORDERED_SUMS = 1, 2


@contextlib.contextmanager
def overlapping_allowed(is_allowed: bool) -> Iterator[None]:
    """Whether a runtime that starts within the block may run independent operations at once."""
    before, state.may_overlap = state.may_overlap, is_allowed
    try:
        yield
    finally:
        state.may_overlap = before


@contextlib.contextmanager
def revision_in_force(revision: int, skips_rows: bool = False) -> Iterator[None]:
    """For what is traced and run within the block. TensorFlow may be imported before it or in it.

    `skips_rows` lets Adam leave out the unused rows of a large embedding.
    """
    before = state.revision, state.skips_rows
    state.revision, state.skips_rows = revision, skips_rows
    wrapt.register_post_import_hook(apply_revision, "tensorflow")
    try:
        yield
    finally:
        state.revision, state.skips_rows = before
        if "tensorflow" in sys.modules:
            apply_revision(sys.modules["tensorflow"])


def has_ordered_sums() -> bool:
    return state.revision >= ORDERED_SUMS


def apply_revision(_tf: Any) -> None:
    """Call again once the user's code has run, which may have set Grappler's options."""
    from orchestrator.compat.tensorflow_sums import order_sums

    order_sums(has_ordered_sums())
