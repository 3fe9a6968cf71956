"""Rows to predict for, as the user has them: in memory or in files."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.read.sources.download import fetched, is_address
from orchestrator.data.read.sources.files import File, list_files
from orchestrator.data.read.sources.layouts.listing import Listing
from orchestrator.data.read.sources.layouts.registry import read_files
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import IMAGE, LABEL, by_column, is_table, table_of
from orchestrator.data.read.tables.pieces import Chunk, Findings, ReadOptions
from orchestrator.data.read.tables.totals import find_totals, totals_warnings
from orchestrator.errors import UserError
from orchestrator.terminal import listed, warn


def memory_table(raw: Any, columns: Sequence[str], row_shape: Sequence[int]) -> pa.Table:
    """Return rows in any form as a table. `row_shape`, of a lone array input, tells one row from many."""
    if is_table(raw):
        return pa.table(raw)
    return table_of(_by_name(raw, columns, row_shape), "the input")


def _by_name(raw: Any, columns: Sequence[str], row_shape: Sequence[int]) -> Mapping[str, Any]:
    if isinstance(raw, Mapping):
        is_one_row = any(
            isinstance(cell, str | bytes) or not hasattr(cell, "__len__") for cell in raw.values()
        )
        if is_one_row:
            return by_column([raw])
        return raw
    is_one_cell = isinstance(raw, str | bytes | os.PathLike) or not hasattr(raw, "__iter__")
    if is_one_cell or _is_one_row(raw, row_shape):
        raw = [raw]
    if not hasattr(raw, "__array__"):
        raw = list(raw)
        if raw and all(isinstance(row, Mapping) for row in raw):
            return by_column(raw)
    if len(columns) == 1:
        return {columns[0]: raw}
    if any(isinstance(row, str) or not hasattr(row, "__len__") or len(row) != len(columns) for row in raw):
        raise UserError(f"Each row needs {len(columns)} values: {', '.join(columns)}.")
    return {name: [row[at] for row in raw] for at, name in enumerate(columns)}


def _is_one_row(raw: Any, row_shape: Sequence[int]) -> bool:
    if not row_shape or not isinstance(raw, np.ndarray):
        return False
    if raw.shape == tuple(row_shape):
        return True
    is_image = len(row_shape) == 3
    return is_image and (raw.shape == tuple(row_shape[:2]) or raw.shape[2:] in ((1,), (3,)))


def input_files(location: str) -> list[File]:
    """Return the files to predict for. People try a sentence in their place, and get advice."""
    advice = "To predict for a text, put it in a file below its column's name. `chat RUN` talks to a chatbot."
    return list_files(location, if_text=advice)


def file_chunks(
    location: str, options: ReadOptions, array_input: str | None, keeps_empty_rows: bool = False
) -> Iterator[Chunk]:
    """Yield the rows to predict for. `array_input` names the run's only input, if an image or an array."""
    findings = Findings()
    rows_of_totals = list[str]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        files = [fetched(location, Path(scratch))] if is_address(location) else input_files(location)
        listing = Listing(files, None, options, Path(scratch), findings, keeps_empty_rows)
        for _, pieces in read_files(listing):
            first = last = None
            for chunk in (chunk for piece in pieces for chunk in piece.chunks()):
                chunk.require_utf8()
                if chunk.origin.spreadsheet and len(chunk):
                    first = first or chunk
                    last = chunk
                yield from _renamed(chunk, array_input, options.target).slices()
            if first and last:
                rows_of_totals += find_totals(first, last)
    for remark in findings.remarks + findings.warnings + totals_warnings(rows_of_totals):
        warn(remark)


def _renamed(chunk: Chunk, array_input: str | None, target: str | None) -> Chunk:
    """Give the columns image or x, and label, the names that the run has for its input and its target."""
    present = chunk.table.column_names
    unnamed = present[:1] in ([IMAGE], ["x"]) and present[1:] in ([], [LABEL])
    if not unnamed or not array_input or names.find([array_input], present):
        return chunk
    return replace(chunk, table=chunk.table.rename_columns([array_input, target or LABEL][: len(present)]))


def require_columns(chunk: Chunk, wanted: Sequence[str], essential: Sequence[str]) -> None:
    """Refuse a chunk without a wanted column, or warn if that is not `essential` or the rows are JSON."""
    present = chunk.table.column_names
    file = chunk.origin.file
    found = names.find(wanted, present)
    if not (found and chunk.origin.sparse):
        needed = [name for name in wanted if name in essential or not found]
        advice = f"The run needs {listed(needed, 20)}. In training, data.inputs=[a,b] chooses the columns."
        names.require(needed, present, file, advice)
    if absent := [name for name in wanted if name not in found]:
        warn(f"{file} lacks {', '.join(absent)}, which training had. The values count as missing.")
