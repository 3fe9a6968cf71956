"""Cells that hold several words or labels: as lists, as lists written out, or as separated text."""

import ast
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import offsets_of
from orchestrator.data.read.tables.arrays import flags, is_list, is_tensor, matches, trimmed
from orchestrator.data.read.tables.pieces import Chunk

_ITEMS = pa.large_list(pa.large_string())
_ITEM = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?)"""
# As JSON, Python and NumPy write a list.
_WRITTEN_LIST = rf"\[\s*(?:{_ITEM}(?:[\s,]+{_ITEM})*)?[\s,]*\]"


def holds_lists(cells: pa.Array) -> np.ndarray:
    """Mark the cells that need no separator."""
    if is_tensor(cells) or is_list(cells.type):
        return np.ones(len(cells), bool)
    return matches(trimmed(cells), _WRITTEN_LIST)


def read_items(cells: pa.Array, separator: str = " ") -> pa.LargeListArray:
    """Read each cell as a list of texts, with none for an empty cell. A space stands for any white space."""
    if is_tensor(cells):
        cells = cells.storage
    if is_list(cells.type) and not is_list(cells.type.value_type):
        return cells.cast(_ITEMS).fill_null(pa.scalar([], _ITEMS))
    text = trimmed(cells)
    if separator == " ":
        items = pc.utf8_split_whitespace(text)
    else:
        items = pc.split_pattern(text, separator)
    special = matches(text, _WRITTEN_LIST) | flags(pc.equal(text, ""))
    if not special.any():
        return items.cast(_ITEMS)
    lists = [list(map(_unquoted, re.findall(_ITEM, cell))) for cell in text.filter(special).to_pylist()]
    places = np.where(special, len(text) + special.cumsum() - 1, np.arange(len(text)))
    return pa.concat_arrays([items.cast(_ITEMS), pa.array(lists, _ITEMS)]).take(places)


def lengths_of(items: pa.Array) -> np.ndarray:
    return pc.list_value_length(items).to_numpy().astype(np.int64)


def with_label_names(chunk: Chunk, name: str) -> pa.Array:
    """Return a column, with names in its lists of numbers where its file gives them, as Hugging Face's do."""
    cells = chunk.column(name)
    names = chunk.origin.class_names.get(name)
    if not names or not is_list(cells.type) or not pa.types.is_integer(cells.type.value_type):
        return cells
    items = read_items(cells)
    codes = pa.array(map(str, range(len(names))), pa.large_string())
    named = pa.array(names, pa.large_string()).take(pc.index_in(items.flatten(), codes))
    return pa.LargeListArray.from_arrays(offsets_of(lengths_of(items)), named)


def _unquoted(item: str) -> str:
    if item[0] not in "\"'":
        return item
    try:
        if item[0] == '"':
            return json.loads(item)
        return ast.literal_eval(item)
    except (ValueError, SyntaxError):  # an escape that the language does not have
        return item[1:-1]
