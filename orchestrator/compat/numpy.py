"""Patches of how NumPy seeds a generator that is given no seed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.compat.patches import Patches


def replace_entropy(patches: Patches, random_bits: Callable[[int], int]) -> None:
    """Seed from `random_bits(count)` each generator that is made without a seed."""
    patches.replace(np.random.bit_generator, "randbits", random_bits)


def rewind_when_reseeded(patches: Patches, is_wanted: Callable[[], bool]) -> None:
    """Make `np.random.seed()` forget how much was drawn before. NumPy keeps its position in the new state."""

    def reseed(original: Callable, seed: Any = None) -> None:
        if seed is None and is_wanted():
            original(0)
        original(seed)

    patches.intercept(np.random, "seed", reseed)
