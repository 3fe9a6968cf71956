"""NumPy's private names. `tests/compat/` fails if their meaning changes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import bit_generator


def replace_entropy(random_bits: Callable[[int], int]) -> None:
    """Seed from `random_bits(count)` each generator that is made without a seed."""
    bit_generator.randbits = random_bits  # type: ignore[attr-defined]


def rewind_when_reseeded(is_wanted: Callable[[], bool]) -> None:
    """Make `np.random.seed()` forget how much was drawn before. NumPy keeps its position in the new state."""
    plain_seed = np.random.seed

    @functools.wraps(plain_seed)
    def seed(seed: Any = None) -> None:
        if seed is None and is_wanted():
            plain_seed(0)
        plain_seed(seed)

    np.random.seed = seed
