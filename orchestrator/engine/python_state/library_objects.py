"""What can be read of the state of other libraries' objects: files, iterators, DataFrames and generators."""

import io
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.tensorflow import dataset_stages
from orchestrator.engine.digests import digest_of

_SAMPLED_ROWS = 1000


def is_written_file(value: Any) -> bool:
    """Return whether this is a file that the script began anew. One that it appends to may be shared."""
    return (
        isinstance(value, io.TextIOWrapper | io.BufferedWriter)
        and "w" in str(getattr(value, "mode", ""))
        and isinstance(getattr(value, "name", None), str | os.PathLike)
        and os.path.isfile(value.name)
    )


def moves_unseen(value: Any) -> bool:
    """Return whether using the object changes a position that cannot be read."""
    if isinstance(value, tf.data.Dataset):
        if not features.PIPELINES.is_usable():
            return True
        return any("Shuffle" in type(stage).__name__ for stage in dataset_stages(value))
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def outline(value: Any) -> Any:
    """Return what shows a change in a library's object: a sample of a DataFrame's rows, or its length."""
    if not hasattr(type(value), "__len__") or isinstance(value, tf.data.Dataset | tf.Tensor):
        return None
    if hasattr(type(value), "iloc"):
        return [len(value), digest_of(value.iloc[:: len(value) // _SAMPLED_ROWS + 1].to_numpy())]
    return len(value)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
