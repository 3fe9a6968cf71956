"""Keep variables' values for later, without a second copy of a large model in memory."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from orchestrator.training.state import TrainingState

_LEAST_BYTES_ON_DISK = 1 << 20


@contextlib.contextmanager
def values_set_aside(state: TrainingState, folder: Path) -> Iterator[Callable[[], None]]:
    """Yields what puts them back. A large state waits in `folder`, in a file that has no name."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        frozen = state.frozen_values()
        readers = [
            (each, functools.partial(frozen.__getitem__, id(each)))
            if id(each) in frozen
            else (each, _kept(each, file, state.is_large))
            for each in state.all_variables()
        ]

        def put_back() -> None:
            for variable, read in readers:
                state.assign(variable, read())

        yield put_back


def _kept(variable: Any, file: IO[bytes], is_large: bool) -> Callable[[], np.ndarray]:
    values = np.asarray(variable.numpy())
    if not is_large or values.nbytes < _LEAST_BYTES_ON_DISK or values.dtype.kind != "f":
        return lambda: values
    shape, dtype, size, place = values.shape, values.dtype, values.nbytes, file.tell()
    if not values.reshape(-1).view(np.uint8).any():  # a new optimizer's moments: two thirds of the state
        return functools.partial(np.zeros, shape, dtype)
    file.write(np.ascontiguousarray(values).data)

    def read() -> np.ndarray:
        file.seek(place)
        return np.frombuffer(file.read(size), dtype).reshape(shape)

    return read
