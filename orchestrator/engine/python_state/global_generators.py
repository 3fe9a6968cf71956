"""The state of the generators behind `random`, `np.random`, and eager `tf.random` and `keras.random`."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.compat.keras import global_seed_generator
from orchestrator.compat.tensorflow import eager_seed_generator


def generator_states() -> dict[str, Any]:
    """Return each generator's state by its library, or None for one that does not exist yet."""
    states: dict[str, Any] = {
        "python": _state_of(random),
        "numpy": np.random.get_state(legacy=False),
        "tensorflow": None,
        "keras": None,
    }
    if eager := eager_seed_generator():
        states["tensorflow"] = _state_of(eager)
    if shared := global_seed_generator():
        states["keras"] = shared.state.numpy().tolist()
    return states


def restore_generators(states: Mapping[str, Any]) -> None:
    """Set those generators that have a state."""
    # Keras's is first, because making it draws from Python's.
    if states.get("keras") and (shared := global_seed_generator(create=True)):
        shared.state.assign(states["keras"])
    if states.get("tensorflow") and (eager := eager_seed_generator()):
        _set_state(eager, states["tensorflow"])
    if states.get("python"):
        _set_state(random, states["python"])
    if states.get("numpy"):
        np.random.set_state(states["numpy"])


def _state_of(generator: Any) -> list[Any]:
    version, words, gaussian = generator.getstate()
    return [version, np.array(words, np.uint32), gaussian]


def _set_state(generator: Any, state: list[Any]) -> None:
    version, words, gaussian = state
    generator.setstate((version, tuple(map(int, words)), gaussian))
