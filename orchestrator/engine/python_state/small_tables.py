"""A small pandas table as plain lists and arrays, and back. Callbacks often keep their history in one."""

import sys
from typing import Any

import numpy as np

_MOST_CELLS = 20_000  # a larger table is data, which is too slow to copy at each checkpoint


def is_small_table(value: Any) -> bool:
    """Return whether the value is a DataFrame that `table_parts` describes without loss."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) is not pandas.DataFrame or value.size > _MOST_CELLS:
        return False
    has_flat_labels = value.index.nlevels == value.columns.nlevels == 1
    dtypes = [value.index.dtype, *value.dtypes]
    return has_flat_labels and all(isinstance(each, np.dtype) or each == "str" for each in dtypes)


def table_parts(table: Any) -> dict[str, Any]:
    return {
        "labels": table.columns.tolist(),
        "index": table.index.to_numpy(copy=True),
        "index_name": table.index.name,
        "dtypes": [str(each) for each in table.dtypes],
        "columns": [column.to_numpy(copy=True) for _, column in table.items()],
    }


def table_from(parts: dict[str, Any]) -> Any:
    import pandas

    index = pandas.Index(parts["index"], name=parts["index_name"])
    pairs = zip(parts["columns"], parts["dtypes"], strict=True)
    columns = [pandas.Series(values, dtype=dtype) for values, dtype in pairs]
    table = pandas.DataFrame(dict(enumerate(columns)), index=range(len(index)))
    return table.set_axis(index).set_axis(parts["labels"], axis="columns")


def fill_table(target: Any, table: Any) -> None:
    """Give `target` the rows and columns of `table`, since other names may refer to it."""
    type(target).__init__(target, table)
