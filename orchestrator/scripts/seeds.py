"""Seed every source of random numbers that a script may use, and keep their state."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.compat.numpy import replace_entropy


def hashed(*parts: object, bits: int = 31) -> int:
    return int.from_bytes(hashlib.shake_128(repr(parts).encode()).digest(-(-bits // 8))) % (1 << bits)


class Seeds:
    """The script's unseeded draws repeat from one start to the next. Its own seeds override these."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        # Unlike any seed that people choose, so that a script which sets its own can be told.
        self.for_tensorflow = hashed("tensorflow", seed, bits=30) + (1 << 29)
        self._draws = 0

    def apply(self) -> None:
        random.seed(self.seed)
        np.random.seed(self.seed)
        replace_entropy(self.draw)  # for `np.random.default_rng()` and `RandomState()`

    def draw(self, bits: int = 31) -> int:
        """In place of the system's entropy."""
        self._draws += 1
        return hashed(self.seed, self._draws, bits=bits)

    def state(self) -> dict[str, Any]:
        """Of the global generators of Python, NumPy, TensorFlow and Keras."""
        from orchestrator.compat import keras, tensorflow

        eager, shared = tensorflow.eager_seed_generator(), keras.global_seed_generator()
        return {
            "python": _state_of(random),
            "numpy": np.random.get_state(legacy=False),
            "draws": self._draws,
            "tensorflow": eager and _state_of(eager),
            "keras": shared and shared.state.numpy().tolist(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        from orchestrator.compat import keras, tensorflow

        if state["keras"]:
            keras.global_seed_generator(create=True).state.assign(state["keras"])
        if state["tensorflow"] and (eager := tensorflow.eager_seed_generator()):
            _set_state(eager, state["tensorflow"])
        _set_state(random, state["python"])
        np.random.set_state(state["numpy"])
        self._draws = state["draws"]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For our own work in the middle of a script, which must draw the numbers that it does under Python."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _state_of(generator: Any) -> list[Any]:
    version, words, gaussian = generator.getstate()
    return [version, np.array(words, np.uint32), gaussian]


def _set_state(generator: Any, state: list[Any]) -> None:
    generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
