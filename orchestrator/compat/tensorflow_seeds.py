"""How TensorFlow seeds a random operation. `tests/workloads/script/test_randomness.py` fails if that changes.

Callers ask `features.RANDOM_OPERATIONS` before they import this.
"""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from orchestrator.compat.patches import Patches


def seeds_without_a_global_seed(operation_seed: int) -> tuple[int, int]:
    """Return the seeds of a seeded operation in a program that never calls `tf.random.set_seed`."""
    return random_seed.DEFAULT_GRAPH_SEED, random_seed._truncate_seed(operation_seed)


def seed_operations(patches: Patches, global_seed: int, seeds_for: Callable) -> None:
    """Set the global seed, and seed each operation by `seeds_for(original, operation_seed)`."""
    # Undoing it by `set_seed` would clear the kernels' caches, under a step that may still be running.
    patches.replace(context.context(), "_seed", global_seed)
    tf.random.set_seed(global_seed)
    patches.intercept(random_seed, "get_seed", seeds_for)
