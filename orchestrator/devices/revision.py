"""The revision of the arithmetic that a run's steps use. It changes the bits, so a run keeps its own.

1. TensorFlow's own sums. They repeat only while a device runs one operation at a time.
2. Sums in a fixed order, which lets a CPU run independent operations at once. Adam skips an embedding's
   unused rows.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from orchestrator.devices.runtime import state

FIRST, ORDERED_SUMS = 1, 2
LATEST = ORDERED_SUMS


@contextlib.contextmanager
def revision_in_force(revision: int) -> Iterator[None]:
    """For what is traced and run within the block. TensorFlow may be imported before it or in it."""
    before, state.revision = state.revision, revision
    wrapt.register_post_import_hook(_follow, "tensorflow")
    try:
        yield
    finally:
        state.revision = before
        if "tensorflow" in sys.modules:
            _follow(sys.modules["tensorflow"])


def has_ordered_sums() -> bool:
    return state.revision >= ORDERED_SUMS


def _follow(_tf: Any) -> None:
    from orchestrator.compat.tensorflow_sums import order_sums

    order_sums(has_ordered_sums())
