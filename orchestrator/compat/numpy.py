"""NumPy's private names. `tests/compat/` fails if their meaning changes."""

from collections.abc import Callable

from numpy.random import bit_generator


def replace_entropy(random_bits: Callable[[int], int]) -> None:
    """Seed from `random_bits(count)` each generator that is made without a seed."""
    bit_generator.randbits = random_bits  # type: ignore[attr-defined]
