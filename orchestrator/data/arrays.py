"""NumPy arrays and Python values as Arrow columns, and back."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import UserError

IMAGE, LABEL = "image", "label"


def to_arrow(values: Any) -> pa.Array:
    """One row for each item along the first axis."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.kind in "biuf":
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
            if values.ndim == 1:
                return pa.array(values)
            shape = values.shape[1:]
            flat = pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), math.prod(shape))
            return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type.value_type, shape), flat)
        if values.dtype.kind == "M":
            return pa.array(values.astype("datetime64[us]"))
    cells = [os.fspath(cell) if isinstance(cell, os.PathLike) else cell for cell in values]
    cells = [cell.item() if isinstance(cell, np.str_ | np.bytes_) else cell for cell in cells]
    if cells and all(hasattr(cell, "__array__") or hasattr(cell, "__array_interface__") for cell in cells):
        arrays = [np.asarray(cell) for cell in cells]
        if arrays[0].dtype.kind in "biuf" and len({array.shape for array in arrays}) == 1:
            return to_arrow(np.stack(arrays))
        cells = [array.tolist() for array in arrays]
    column = cells_to_arrow(cells)
    if pa.types.is_binary(column.type):
        # TensorFlow and NumPy hand text over as bytes.
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            pass
    return column


def cells_to_arrow(cells: Sequence[Any]) -> pa.Array:
    """Typed where the cells agree on a type, and as text where they do not."""
    types = {float if type(cell) is int else type(cell) for cell in cells if cell is not None}
    if len(types) <= 1:
        try:
            return pa.array(cells)
        except (pa.ArrowException, OverflowError):
            pass
    return pa.array([cell_text(cell) for cell in cells], pa.string())


def cell_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def is_tensor(column: pa.Array) -> bool:
    return isinstance(column.type, pa.FixedShapeTensorType)


def tensor_values(column: pa.Array) -> np.ndarray:
    return column.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *column.type.shape)


def looks_like_images(column: pa.Array) -> bool:
    if not is_tensor(column) or column.type.value_type != pa.uint8():
        return False
    return len(column.type.shape) == 2 or (len(column.type.shape) == 3 and column.type.shape[2] in (1, 3))


def table_of(
    arrays: Mapping[str, Any], what: str, hints: Mapping[str, dict[str, str]] | None = None
) -> pa.Table:
    """`hints` tell a column's kind where its source knows it, and ride along as the field's metadata."""
    columns = {str(name): to_arrow(values) for name, values in arrays.items()}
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


def by_column(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = {key: None for record in records for key in record}
    return {key: [record.get(key) for record in records] for key in keys}


def is_table(rows: Any) -> bool:
    """Arrow's own, and the data frames of pandas, Polars and others."""
    return hasattr(rows, "__arrow_c_stream__") and (hasattr(rows, "columns") or hasattr(rows, "schema"))


def examples_table(inputs: Any, labels: Any, what: str) -> pa.Table:
    """The table of a Keras-style `(x, y)`: `image` or `x`, and `label`."""
    inputs = to_arrow(inputs)
    arrays = {IMAGE if looks_like_images(inputs) else "x": inputs}
    return table_of(arrays if labels is None else {**arrays, LABEL: labels}, what)
