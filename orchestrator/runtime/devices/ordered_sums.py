"""Whether a run's steps add in a fixed order. That changes the bits, so a run keeps its choice.

TensorFlow's own sums repeat only while a device runs one operation at a time. Ordered sums let a CPU run
independent operations at once, and come with quicker gradients for convolutions.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from orchestrator.runtime.devices.runtime import state


@contextlib.contextmanager
def overlapping_allowed(is_allowed: bool) -> Iterator[None]:
    """Whether a runtime that starts within the block may run independent operations at once."""
    before, state.may_overlap = state.may_overlap, is_allowed
    try:
        yield
    finally:
        state.may_overlap = before


@contextlib.contextmanager
def sums_in_force(ordered_sums: bool, skips_rows: bool = False) -> Iterator[None]:
    """For what is traced and run within the block. TensorFlow may be imported before it or in it.

    `skips_rows` lets Adam leave out the unused rows of a large embedding.
    """
    before = state.ordered_sums, state.skips_rows
    state.ordered_sums, state.skips_rows = ordered_sums, skips_rows
    wrapt.register_post_import_hook(apply_sums, "tensorflow")
    try:
        yield
    finally:
        state.ordered_sums, state.skips_rows = before
        if "tensorflow" in sys.modules:
            apply_sums(sys.modules["tensorflow"])


def has_ordered_sums() -> bool:
    return state.ordered_sums


def apply_sums(_tf: Any) -> None:
    """Call again once the user's code has run, which may have set Grappler's options."""
    from orchestrator.compat.tensorflow_sums import order_sums

    order_sums(has_ordered_sums())
