"""NumPy arrays and Python values as Arrow columns, and a column's cells as text."""

import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import Ragged
from orchestrator.errors import UserError

IMAGE = "image"
LABEL = "label"
# Arrow writes and reads no type that is nested much deeper.
MOST_ARROW_DEPTH = 60
MISSING_MARKS = (
    *("", "?", "-", "--", "–", "—", ".", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "\\N"),
    *("NaN", "nan", "NAN", "NaT", "null", "NULL", "Null", "None", "none", "#DIV/0!", "#VALUE!"),
)


def to_arrow(values: Any) -> pa.Array:
    """Return a column with one row for each item along the first axis."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.kind in "biuf":
            return _numbers_to_arrow(values)
        if values.dtype.kind == "M":
            return pa.array(values.astype("datetime64[us]"))
    cells = [os.fspath(cell) if isinstance(cell, os.PathLike) else cell for cell in values]
    cells = [cell.item() if isinstance(cell, np.str_ | np.bytes_) else cell for cell in cells]
    if cells and all(hasattr(cell, "__array__") or hasattr(cell, "__array_interface__") for cell in cells):
        arrays = list(map(np.asarray, cells))
        if arrays[0].dtype.kind in "biuf" and len({array.shape for array in arrays}) == 1:
            return to_arrow(np.stack(arrays))
        cells = [array.tolist() for array in arrays]
    column = cells_to_arrow(cells)
    if pa.types.is_binary(column.type):
        # TensorFlow and NumPy hand text over as bytes.
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.string())
    return column


def _numbers_to_arrow(values: np.ndarray) -> pa.Array:
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    if values.ndim == 1:
        return pa.array(values)
    shape = values.shape[1:]
    flat = pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), math.prod(shape))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type.value_type, shape), flat)


def cells_to_arrow(cells: Sequence[Any]) -> pa.Array:
    """Return a typed column where the cells agree on a type, and one of text where they do not."""
    types = set(map(type, cells)) - {NoneType}
    if len(types) <= 1 or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            column = pa.array(cells)
            if _depth(column.type) <= MOST_ARROW_DEPTH:
                return column
    return pa.array(list(map(cell_text, cells)), pa.string())


def _depth(kind: pa.DataType) -> int:
    level = [kind]
    depth = 0
    while level := [outer.field(index).type for outer in level for index in range(outer.num_fields)]:
        depth += 1
    return depth


def cell_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def scalar_text(cell: pa.Scalar) -> str:
    """Return a cell as text, which is empty for what Python cannot hold, such as the year 10000."""
    try:
        return cell_text(cell.as_py())
    except (OverflowError, ValueError, KeyError, pa.ArrowException):
        return ""


def is_tensor(column: pa.Array) -> bool:
    return isinstance(column.type, pa.FixedShapeTensorType)


def tensor_values(column: pa.Array) -> np.ndarray:
    return column.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *column.type.shape)


def looks_like_images(column: pa.Array) -> bool:
    if not is_tensor(column) or column.type.value_type != pa.uint8():
        return False
    shape = column.type.shape
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def table_of(
    arrays: Mapping[str, Any], what: str, hints: Mapping[str, dict[str, str]] | None = None
) -> pa.Table:
    """Return the arrays as a table. `hints` tell a column's kind, and become its field's metadata."""
    columns = {str(name): _column_of(values, name, what) for name, values in arrays.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise UserError(
            f"The arrays of {what} differ in their number of rows: {lengths}.\n"
            "Give every array one item for each row, along its first axis."
        )
    fields = [
        pa.field(name, column.type, metadata=(hints or {}).get(name)) for name, column in columns.items()
    ]
    return pa.table(list(columns.values()), schema=pa.schema(fields))


def _column_of(values: Any, name: str, what: str) -> pa.Array:
    if isinstance(values, np.ndarray):
        kind = values.dtype.kind
        fix = "Give numbers, text or one date for each row, along the first axis."
        if not values.ndim or (kind in "biuf" and 0 in values.shape[1:]):
            raise UserError(f"The array {name} of {what} has the shape {values.shape}.\n{fix}")
        if kind == "c" or (kind == "f" and values.itemsize > 8) or (kind == "M" and values.ndim > 1):
            raise UserError(f"The array {name} of {what} holds {values.dtype}, {values.shape}.\n{fix}")
    return to_arrow(values)


def by_column(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = {key: None for record in records for key in record}
    return {key: [record.get(key) for record in records] for key in keys}


def is_table(rows: Any) -> bool:
    """Return whether this is a table of Arrow's, or a data frame of pandas, Polars or another library."""
    return hasattr(rows, "__arrow_c_stream__") and (hasattr(rows, "columns") or hasattr(rows, "schema"))


def examples_table(inputs: Any, labels: Any, what: str) -> pa.Table:
    """Return a Keras-style `(x, y)` as a table with the columns `image` or `x`, and `label`."""
    inputs = _column_of(inputs, "x", what)
    arrays = {IMAGE if looks_like_images(inputs) else "x": inputs}
    if labels is not None:
        arrays[LABEL] = labels
    return table_of(arrays, what)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def combined(cells: pa.ChunkedArray) -> pa.Array:
    """Join the chunks. Their categories together may be too many for the narrow codes that pandas writes."""
    if cells.num_chunks == 1:
        return cells.chunk(0)
    if pa.types.is_dictionary(cells.type) and cells.type.index_type.bit_width < 32:
        cells = cells.cast(pa.dictionary(pa.int32(), cells.type.value_type, cells.type.ordered))
    return cells.combine_chunks()


def as_text(cells: pa.Array) -> pa.Array:
    """Return any cells as text, which is empty for a missing one."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        if is_list(cells.type):
            cells = pc.binary_join(cells.cast(pa.large_list(pa.string())), " ")
        text = cells.cast(pa.large_string())
        if text.null_count:
            return text.fill_null("")
        return text
    except pa.ArrowException:
        return pa.array(map(scalar_text, cells), pa.large_string())


def text_bytes(text: pa.Array) -> Ragged:
    """Return the bytes of a large string array, without a copy."""
    offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return Ragged(data[offsets[0] : offsets[-1]], offsets - offsets[0])


def trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(as_text(cells))


def present_text(cells: pa.Array) -> pa.Array:
    """Return trimmed text, with null for the usual marks of a missing number or date."""
    text = trimmed(cells)
    missing = pc.is_in(text, _missing_marks())
    if missing.true_count:
        return pc.if_else(missing, None, text)
    return text


@functools.cache
def _missing_marks() -> pa.Array:
    # Made on first use: Arrow imports pandas for its first array, which opening a store need not wait for.
    return pa.array(MISSING_MARKS, pa.large_string())


def flags(truths: pa.Array) -> np.ndarray:
    if truths.null_count:
        truths = truths.fill_null(False)
    return truths.to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def reasons(rows: np.ndarray, reason: str) -> dict[int, str]:
    return dict.fromkeys(np.flatnonzero(rows).tolist(), reason)


def shown(cell: pa.Scalar) -> str:
    text = scalar_text(cell)
    if len(text) > 40:
        text = f"{text[:40]}..."
    return repr(text)
