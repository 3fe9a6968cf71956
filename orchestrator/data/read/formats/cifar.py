"""The Python batches of CIFAR-10."""

import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.data.read.formats.data_file import DataFile, Part, refusing_damage
from orchestrator.data.read.tables.arrays import examples_table

_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class _ArraysOnly(pickle.Unpickler):
    """Unpickles arrays alone, since a pickle may run any code that it is allowed to name."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return allowed[name]


def recognises(file: DataFile) -> bool:
    return file.start.startswith(b"\x80") and bool(re.fullmatch(r"data_batch_\d|test_batch", file.path.name))


def read(file: DataFile) -> Iterator[Part]:
    with refusing_damage(f"{file.name} is not a batch of CIFAR-10", "Download it again."):
        with file.path.open("rb") as stream:
            batch = _ArraysOnly(stream, encoding="latin1").load()
        images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = np.array(_CIFAR_CLASSES)[batch["labels"]]
    yield file.part(examples_table(images, labels, file.name))
