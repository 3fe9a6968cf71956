"""Pairs of .npy files, such as `X_train.npy` and `y_train.npy`."""

from collections.abc import Iterator

import numpy as np

from orchestrator.data.read.formats import npz
from orchestrator.data.read.formats.data_file import DataFile
from orchestrator.data.read.formats.npz import as_pixels, holds_pixels, load_arrays
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.layouts.listing import Listing, Parts
from orchestrator.data.read.tables.arrays import examples_table
from orchestrator.data.read.tables.pieces import (
    PIECE_BYTES,
    PIECE_ROWS,
    Origin,
    ParsedPiece,
    Piece,
    numbered,
    rows_within,
)
from orchestrator.data.read.tables.split_names import pair_arrays
from orchestrator.errors import UserError


def recognises(listing: Listing) -> bool:
    return any(_pairs(listing).values())


def read(listing: Listing) -> Parts:
    pairs = _pairs(listing)
    listing.leave_out_all_but([*pairs, *pairs.values()], "no array of inputs or of their labels")
    splits = listing.by_split(list(pairs))
    files = {}
    for split, own in splits.items():
        files[split] = [file for inputs in own for file in (inputs, pairs[inputs]) if file]
    listing.understood("arrays of inputs and of labels", files)
    for split, own in splits.items():
        for inputs in own:
            yield split, _pieces(inputs, pairs[inputs], listing)


def _pairs(listing: Listing) -> dict[File, File | None]:
    arrays = {"/".join(file.parts): file for file in listing.others if ".npy" in file.path.suffixes}
    pairs, _ = pair_arrays(arrays)
    return {arrays[inputs]: arrays.get(labels or "") for inputs, labels in pairs.items()}


def _pieces(inputs: File, labels: File | None, listing: Listing) -> Iterator[Piece]:
    """Yield the memory-mapped files a stretch at a time."""
    x = _array(listing.opened(inputs))
    y = None
    if labels:
        y = _array(listing.opened(labels))
        if len(x) != len(y):
            raise UserError(
                f"{inputs.name} has {len(x):,} rows, and {labels.name} has {len(y):,}.\n"
                "Give both one item for each row, along their first axis."
            )
    are_pixels = holds_pixels(x)
    step = rows_within(PIECE_ROWS, PIECE_BYTES, len(x), x.nbytes)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        stretch = x[rows]
        if are_pixels:
            stretch = as_pixels(stretch)
        table = examples_table(stretch, None if y is None else y[rows], inputs.name)
        yield ParsedPiece(numbered(table, Origin(inputs.name), start + 1))


def _array(file: DataFile) -> np.ndarray:
    if not npz.recognises(file) or file.zip_members():
        raise UserError(f"{file.name} is not an array of NumPy's.\nSave it with numpy.save.")
    return load_arrays(file)["x"]
