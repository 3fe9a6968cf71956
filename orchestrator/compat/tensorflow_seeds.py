"""How TensorFlow seeds a random operation. `tests/workloads/script/test_randomness.py` fails if that changes.

Callers ask `features.RANDOM_OPERATIONS` before they import this.
"""

import functools
from collections.abc import Callable

from tensorflow.python.framework import random_seed

SeedPair = tuple[int, int]
_plain_seeds = random_seed.get_seed


def seeds_without_a_global_seed(operation_seed: int) -> SeedPair:
    """Return the seeds of a seeded operation in a program that never calls `tf.random.set_seed`."""
    return random_seed.DEFAULT_GRAPH_SEED, random_seed._truncate_seed(operation_seed)


def replace_operation_seeds(seeds_for: Callable[[Callable, int | None], SeedPair]) -> None:
    """Seed operations by `seeds_for(original, operation_seed)`, for the rest of this process."""
    random_seed.get_seed = functools.partial(seeds_for, _plain_seeds)
