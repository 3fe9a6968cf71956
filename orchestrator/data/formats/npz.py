"""NumPy's files: .npz with Keras's key names, and .npy."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.data.formats.data_file import DataFile, Part
from orchestrator.data.tables.arrays import examples_table, table_of
from orchestrator.errors import UserError

_NPZ_SPLITS = {
    "train": "train",
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    "test": "test",
}


def recognises(file: DataFile) -> bool:
    suffixes = {Path(member).suffix for member in file.zip_members()}
    return file.start.startswith(b"\x93NUMPY") or suffixes == {".npy"}


def read(file: DataFile) -> Iterator[Part]:
    """Each split that the keys name. Other keys are the columns of one table, whose split is None."""
    try:
        loaded = np.load(file.plain_path(), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"x": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{file.name} cannot be read ({error}).\n"
            "Save it with numpy.savez, from arrays of numbers or text."
        ) from None
    lowered = {key.lower(): array for key, array in arrays.items()}
    suffixes = {f"_{name}": split for name, split in _NPZ_SPLITS.items() if f"x_{name}" in lowered}
    if not suffixes and not ("x" in lowered and set(lowered) <= {"x", "y"}):
        yield file.part(table_of({key: array for key, array in arrays.items() if array.ndim}, file.name))
        return
    for suffix in suffixes or [""]:
        inputs, labels = _as_pixels(lowered[f"x{suffix}"]), lowered.get(f"y{suffix}")
        yield file.part(examples_table(inputs, labels, file.name), suffixes.get(suffix))


def _as_pixels(inputs: np.ndarray) -> np.ndarray:
    whole_numbers = inputs.dtype.kind in "iu"
    if inputs.ndim > 2 and whole_numbers and inputs.size and 0 <= inputs.min() <= inputs.max() <= 255:
        inputs = inputs.astype(np.uint8, copy=False)
    channels_first = inputs.ndim == 4 and inputs.shape[1] in (1, 3) and inputs.shape[3] > 4
    return inputs.transpose(0, 2, 3, 1) if channels_first and inputs.dtype == np.uint8 else inputs
