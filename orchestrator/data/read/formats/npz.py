"""NumPy's files: .npz with keys such as x_train or train_images, and .npy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.data.read.formats.data_file import DataFile, Part, refusing_damage
from orchestrator.data.read.tables.arrays import examples_table, table_of
from orchestrator.data.read.tables.split_names import pair_arrays, split_in

_SPLIT_SUFFIXES = ("_train", "_val", "_valid", "_validation", "_test")


def recognises(file: DataFile) -> bool:
    suffixes = {Path(member).suffix for member in file.zip_members()}
    return file.start.startswith(b"\x93NUMPY") or suffixes == {".npy"}


def read(file: DataFile) -> Iterator[Part]:
    """Yield each split that the keys name. Other keys are the columns of one table."""
    arrays = load_arrays(file)
    lowered = {key.lower(): array for key, array in arrays.items()}
    suffixes = [suffix for suffix in _SPLIT_SUFFIXES if f"x{suffix}" in lowered]
    pairs, others = pair_arrays(arrays)
    splits = set(map(split_in, pairs))
    if not suffixes and None not in splits and len(splits) == len(pairs) > 0:
        file.findings.leave_out([f"{file.name}: {key}" for key in others], "neither inputs nor their labels")
        for inputs, labels in pairs.items():
            table = examples_table(_inputs(arrays[inputs]), arrays.get(labels or ""), file.name)
            yield file.part(table, split_in(inputs))
    elif suffixes or set(lowered) - {"y"} == {"x"}:
        for suffix in suffixes or [""]:
            table = examples_table(_inputs(lowered[f"x{suffix}"]), lowered.get(f"y{suffix}"), file.name)
            yield file.part(table, split_in(suffix))
    else:
        yield file.part(table_of({key: array for key, array in arrays.items() if array.ndim}, file.name))


def load_arrays(file: DataFile) -> dict[str, np.ndarray]:
    """Return the file's arrays by key. That of an .npy file is `x`, and is memory-mapped."""
    fix = "Save it with numpy.savez, from arrays of numbers or text."
    with refusing_damage(f"{file.name} cannot be read", fix):
        loaded = np.load(file.plain_path(), mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": np.atleast_1d(loaded)}
        with loaded:
            arrays = dict(loaded)
        for key, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise ValueError(f"{key} is no array")
        return arrays


def holds_pixels(inputs: np.ndarray) -> bool:
    if inputs.ndim <= 2 or inputs.dtype.kind not in "iu" or not inputs.size:
        return False
    return bool(inputs.min() >= 0 and inputs.max() <= 255)


def as_pixels(inputs: np.ndarray) -> np.ndarray:
    """Return images as bytes, with the channels last."""
    if inputs.ndim == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] > 4:
        inputs = inputs.transpose(0, 2, 3, 1)
    return inputs.astype(np.uint8, copy=False)


def _inputs(inputs: np.ndarray) -> np.ndarray:
    if holds_pixels(inputs):
        return as_pixels(inputs)
    return inputs
