"""Files of arrays: .npz with Keras's key names, .npy, IDX, and CIFAR-10's batches."""

import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.arrays import examples_table, table_of
from orchestrator.data.formats.text import open_plain
from orchestrator.errors import UserError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPZ_SPLITS = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
CIFAR_BATCH = re.compile(r"data_batch_\d|test_batch")
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def npz_tables(path: Path, file: str) -> Iterator[tuple[str | None, pa.Table]]:
    """Each split that the keys name. Other keys are the columns of one table, whose split is None."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"x": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{file} cannot be read ({error}).\nSave it with numpy.savez, from arrays of numbers or text."
        ) from None
    lowered = {key.lower(): array for key, array in arrays.items()}
    suffixes = {f"_{name}": split for name, split in _NPZ_SPLITS.items() if f"x_{name}" in lowered}
    if not suffixes and not ("x" in lowered and set(lowered) <= {"x", "y"}):
        yield None, table_of({key: array for key, array in arrays.items() if array.ndim}, file)
        return
    for suffix in suffixes or [""]:
        inputs, labels = _as_pixels(lowered[f"x{suffix}"]), lowered.get(f"y{suffix}")
        yield suffixes.get(suffix), examples_table(inputs, labels, file)


def _as_pixels(inputs: np.ndarray) -> np.ndarray:
    whole_numbers = inputs.dtype.kind in "iu"
    if inputs.ndim > 2 and whole_numbers and inputs.size and 0 <= inputs.min() <= inputs.max() <= 255:
        inputs = inputs.astype(np.uint8, copy=False)
    channels_first = inputs.ndim == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] > 4
    return inputs.transpose(0, 2, 3, 1) if channels_first and inputs.dtype == np.uint8 else inputs


def is_idx(start: bytes) -> bool:
    return len(start) >= 8 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 1 <= start[3] <= 4


def idx_labels_path(images: Path) -> Path:
    return images.with_name(re.sub(r"idx\d", "idx1", images.name.replace("images", "labels")))


def idx_table(path: Path, file: str) -> pa.Table:
    """The images of an IDX file, with the labels of its sibling where there is one."""
    labels = idx_labels_path(path)
    labelled = labels != path and labels.exists()
    return examples_table(_read_idx(path, file), _read_idx(labels, labels.name) if labelled else None, file)


def _read_idx(path: Path, file: str) -> np.ndarray:
    with open_plain(path, file) as stream:
        content = stream.read()
    if is_idx(content):
        dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
        shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
        if len(content) - start == math.prod(shape) * dtype.itemsize:
            return np.frombuffer(content, dtype, offset=start).reshape(shape)
    raise UserError(
        f"{file} is a damaged IDX file: its size does not fit its header.\nCopy or download it again."
    )


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10 is published as pickles, and a pickle may run any code that it is allowed to name."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return allowed[name]


def cifar_table(path: Path, file: str) -> pa.Table:
    try:
        with path.open("rb") as stream:
            batch = _ArraysOnly(stream, encoding="latin1").load()
        images = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = np.array(_CIFAR_CLASSES)[batch["labels"]]
    except (pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not a batch of CIFAR-10 ({error}).\nDownload it again.") from None
    return examples_table(images, labels, file)
