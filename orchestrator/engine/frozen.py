"""Find the weights that a run leaves as they are, so that its checkpoints can share one copy of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.store.checkpoints.file import Frozen, Place

# Below these, a file of their own costs more than it saves.
_LEAST_VALUES = 1024
_LEAST_BYTES = 256 << 10


class FrozenWeights:
    """Each reading compares them with the first, as a step or a hook may assign what is not trainable."""

    def __init__(self, variables: Mapping[str, list[Any]]) -> None:
        self._variables = {
            (owner, position): variable
            for owner, own in variables.items()
            for position, variable in enumerate(own)
            if owner.startswith("model/")
            and not variable.trainable
            and variable.dtype == "float32"
            and math.prod(variable.shape) >= _LEAST_VALUES
        }
        self._last: Frozen | None = None

    def read(self) -> Frozen | None:
        """Return the same object for as long as none has changed, or None if they are too few."""
        if sum(4 * math.prod(variable.shape) for variable in self._variables.values()) < _LEAST_BYTES:
            return None
        now = {place: view_of(variable) for place, variable in self._variables.items()}
        if self._last is None:
            self._last = Frozen(now)
        changed: list[Place] = [place for place in now if not _same(now[place], self._last.arrays[place])]
        if not changed:
            return self._last
        for place in changed:
            del self._variables[place]
        self._last = None
        return self.read()

    def is_as_read(self, variable: Any, array: np.ndarray) -> bool:
        """Return whether `array` is the variable's own memory, so that assigning it would only copy it."""
        is_ours = self._last and any(array is each for each in self._last.arrays.values())
        return bool(is_ours and np.may_share_memory(view_of(variable), array))


def view_of(variable: Any) -> np.ndarray:
    """Read without a copy on a CPU. TensorFlow does not write into memory that a tensor still refers to."""
    return np.asarray(memoryview(tf.convert_to_tensor(variable)))


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.may_share_memory(first, second) or np.array_equal(first.view(np.int32), second.view(np.int32))
