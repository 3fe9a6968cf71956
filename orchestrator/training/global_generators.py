"""The state of the generators behind `random`, `np.random`, and eager `tf.random` and `keras.random`."""

import random
from typing import Any

import numpy as np

from orchestrator.compat.keras import global_seed_generator
from orchestrator.compat.tensorflow import eager_seed_generator


def generator_states() -> dict[str, Any]:
    """Each generator's state as JSON values, by its library."""
    name, words, *rest = np.random.get_state()
    states = {"python": _state_of(random), "numpy": [name, np.asarray(words).tolist(), *rest]}
    if eager := eager_seed_generator():
        states["tensorflow"] = _state_of(eager)
    if shared := global_seed_generator():
        states["keras"] = shared.state.numpy().tolist()
    return states


def restore_generators(states: dict[str, Any]) -> None:
    """Set those generators that `states` has."""
    # Keras's is first, because making it draws from Python's.
    if "keras" in states and (shared := global_seed_generator(create=True)):
        shared.state.assign(states["keras"])
    if "tensorflow" in states and (eager := eager_seed_generator()):
        _set_state(eager, states["tensorflow"])
    if "python" in states:
        _set_state(random, states["python"])
    if "numpy" in states:
        np.random.set_state(tuple(states["numpy"]))


def _state_of(generator: Any) -> list[Any]:
    version, words, gaussian = generator.getstate()
    return [version, list(words), gaussian]


def _set_state(generator: Any, state: list[Any]) -> None:
    version, words, gaussian = state
    generator.setstate((version, tuple(words), gaussian))
