"""Keep variables' values for later, without a second copy of a large model in memory."""

import functools
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.engine.state import TrainingState

_LEAST_BYTES_ON_DISK = 1 << 20


class ValuesAside:
    """Keeps the present values. Those of a large state wait in `folder`, in a file that goes with this."""

    def __init__(self, state: TrainingState, folder: Path) -> None:
        self._state = state
        self._frozen = state.frozen_values()
        file = None
        if state.is_large:
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, file.close)
        changing = (each for each in state.all_variables() if id(each) not in self._frozen)
        self._readers = {id(each): _kept(each, file) for each in changing}

    def read(self, variable: Any) -> np.ndarray:
        if id(variable) in self._frozen:
            return self._frozen[id(variable)]
        return self._readers[id(variable)]()

    def put_back(self) -> None:
        for variable in self._state.all_variables():
            self._state.assign(variable, self.read(variable))


def _kept(variable: Any, file: IO[bytes] | None) -> Callable[[], np.ndarray]:
    values = np.asarray(variable.numpy())
    if file is None or values.nbytes < _LEAST_BYTES_ON_DISK or values.dtype.kind != "f":
        return lambda: values
    shape = values.shape
    dtype = values.dtype
    size = values.nbytes
    place = file.tell()
    if not values.reshape(-1).view(np.uint8).any():  # a new optimizer's moments: two thirds of the state
        return functools.partial(np.zeros, shape, dtype)
    file.write(np.ascontiguousarray(values).data)

    def read() -> np.ndarray:
        file.seek(place)
        return np.frombuffer(file.read(size), dtype).reshape(shape)

    return read
