"""Seed every source of random numbers that a script may use, and keep their state."""

import collections
import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from orchestrator.compat.patches import Patches
from orchestrator.config.seed import is_fresh
from orchestrator.engine.hashing import hashed
from orchestrator.workloads.script.random_streams import (
    RandomStream,
    current_stream,
    draw_bits,
    install_streams,
)


class Seeds:
    """The script's unseeded draws repeat from one start to the next. Its own seeds override these."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # Unlike any seed that people choose, so that a script which sets its own can be told.
        self.for_tensorflow = hashed("tensorflow", seed, bits=30) + (1 << 29)
        self._stream = RandomStream(seed)
        self._traced_operations: collections.Counter[str] = collections.Counter()

    def apply(self, patches: Patches) -> None:
        random.seed(self.seed)
        np.random.seed(self.seed)
        install_streams(patches, self._stream)

    def apply_to_tensorflow(self, patches: Patches) -> None:
        from orchestrator.compat.tensorflow_seeds import seed_operations

        seed_operations(patches, self.for_tensorflow, self._operation_seeds)

    @property
    def scripts_own(self) -> int | None:
        """The global seed that the script itself has given to TensorFlow, if any."""
        from orchestrator.compat.tensorflow import global_seed

        seed = global_seed()
        if seed == self.for_tensorflow:
            return None
        return seed

    def for_fit(self, call_number: int, steps_trained: int) -> tuple[int, int]:
        """Return the seeds from which a call of `fit` shuffles arrays.

        A script that seeds itself gives the same result each time under Python, so a fresh seed has no say.
        """
        if is_fresh(self.seed) and self.scripts_own is not None:
            return self.scripts_own % 2**32, steps_trained % 2**32
        return self.seed, call_number

    def _operation_seeds(self, original: Callable, operation_seed: int | None) -> tuple[int, int]:
        """Undo what our global seed would change, besides making unseeded operations repeat."""
        import tensorflow as tf

        from orchestrator.compat.tensorflow import global_seed
        from orchestrator.compat.tensorflow_seeds import seeds_without_a_global_seed

        if global_seed() != self.for_tensorflow:
            return original(operation_seed)
        if operation_seed is not None:
            return seeds_without_a_global_seed(operation_seed)
        if current_stream() is not self._stream:
            return original(draw_bits())  # forked children would all continue one sequence
        if tf.executing_eagerly():
            return original(None)
        # TensorFlow numbers the operations of each function from 0, so all would draw the same numbers.
        function = getattr(tf.compat.v1.get_default_graph(), "name", "")
        self._traced_operations[function] += 1
        return original(hashed(function, self._traced_operations[function]))

    def state(self) -> dict[str, Any]:
        """Return the state of the global generators, and of the draws that stand in for entropy."""
        from orchestrator.engine.python_state.global_generators import generator_states

        return generator_states() | {"draws": self._stream.draws, "children": dict(self._stream.children)}

    def restore(self, state: dict[str, Any]) -> None:
        from orchestrator.engine.python_state.global_generators import restore_generators

        restore_generators(state)
        self._stream.draws = state["draws"]
        self._stream.children = dict(state["children"])


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hide our own work in the middle of a script, which must draw the numbers that it does under Python."""
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
