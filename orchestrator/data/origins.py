"""Where a training row came from. A store does not keep that, so the source is read again up to the row.

A row is named only if it encodes to just what the store holds, so a file that has changed misleads nobody.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.data import DataSettings
from orchestrator.data.build.indexed import IndexedRows
from orchestrator.data.cache.arrays import ArrayRows, map_array
from orchestrator.data.cache.cache import cache_folder
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import SET_ASIDE_FILE, Dataset
from orchestrator.data.fields import TARGET, WEIGHT, Batch, input_fields
from orchestrator.data.read.sources.function_call import SourceCall
from orchestrator.data.read.sources.source import find_source
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import scalar_text
from orchestrator.data.read.tables.pieces import Chunk, Findings

_LONGEST_VALUE = 60
_SHARED_FIELDS = ("numbers", "categories")


@dataclass(frozen=True)
class RowOrigin:
    place: str
    record: dict[str, Any]  # `file` and `line`, and `index` for a row that is in no file
    cells: dict[str, str] = field(default_factory=dict)  # those that are short enough to show


def find_origins(
    dataset: Dataset, settings: DataSettings, rows: Collection[int], goes_on: Callable[[], bool]
) -> dict[int, RowOrigin]:
    """Find these training rows in the source. One that is not found while `goes_on()` goes by its number."""
    train = dataset.splits["train"]
    if isinstance(train, IndexedRows):
        return {row: _by_index(train.name, int(train.selection.index[row])) for row in rows}
    found = {row: _by_index("the prepared training rows", row) for row in rows}
    # The source may be gone, or be a function of the user's that raises.
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as scratch:
        chunks = _chunks(settings, dataset.preprocessor, Path(scratch), goes_on)
        with contextlib.closing(chunks):
            found.update(_matches(dataset, chunks, rows))
    return found


def column_at(preprocessor: Preprocessor, field_name: str, position: int | None) -> str | None:
    """Return the column that gives this position of a batch's field."""
    position = position or 0
    if field_name in (TARGET, WEIGHT):
        column = preprocessor.target_column if field_name == TARGET else preprocessor.weight_column
        if not column:
            return None
        sources = column.sources
        if preprocessor.fields[field_name].shape == (len(sources),):
            return sources[position]
        if len(sources) == 1:
            return sources[0]
        return None
    if field_name in _SHARED_FIELDS:
        own = [column for column in preprocessor.columns if column.field().kind == field_name]
        return [column.name for column in own for _ in range(column.field().shape[0] or 0)][position]
    alone = [column.name for column in preprocessor.columns if column.field().kind not in _SHARED_FIELDS]
    fields = [name for name in input_fields(preprocessor.fields) if name not in _SHARED_FIELDS]
    return dict(zip(fields, alone, strict=True)).get(field_name)


def _by_index(whose: str, index: int) -> RowOrigin:
    return RowOrigin(f"index {index} of {whose}", {"file": None, "line": None, "index": index})


def _chunks(
    settings: DataSettings, preprocessor: Preprocessor, scratch: Path, goes_on: Callable[[], bool]
) -> Generator[Chunk, None, None]:
    """Yield all of the source, in the order that the store was written in."""
    source = find_source(settings, cache_folder(settings.cache_dir))
    own = None
    if settings.source_function:
        own = SourceCall(settings.source_function, source).parts()
    for _, pieces in source.parts(preprocessor.reading, scratch, Findings(), own):
        for chunk in (chunk for piece in pieces for chunk in piece.chunks() if len(chunk)):
            if not goes_on():
                return
            yield chunk


def _matches(
    dataset: Dataset, chunks: Iterator[Chunk], rows: Collection[int]
) -> Iterator[tuple[int, RowOrigin]]:
    """Yield the rows that are found. Counting leads to each, or with `data.limit` to a place before it."""
    preprocessor = dataset.preprocessor
    train = dataset.splits["train"]
    stored = map_array(dataset.folder / "train.rows", "int64")
    wanted = {row: train.take(np.array([row])) for row in rows}
    set_aside = _places_set_aside(dataset)
    counted = 0
    for raw in chunks:
        chunk = preprocessor.transformed(raw)
        usable = np.arange(len(chunk))
        if set_aside:
            usable = usable[[chunk.place(row) not in set_aside for row in range(len(chunk))]]
        for row in list(wanted):
            candidates = usable[max(0, int(stored[row]) - counted) :]
            at = _first_equal(preprocessor, chunk, candidates[:1], wanted[row])
            if at is None:
                at = _first_equal(preprocessor, chunk, candidates[1:], wanted[row])
            if at is not None:
                yield row, _origin(preprocessor, raw, chunk, at, wanted.pop(row))
        counted += len(usable)
        if not wanted:
            return


def _places_set_aside(dataset: Dataset) -> set[str]:
    if not dataset.report.set_aside:
        return set()
    with (dataset.folder / SET_ASIDE_FILE).open(encoding="utf-8") as file:
        return {json.loads(line)["place"] for line in file}


def _only(chunk: Chunk, rows: np.ndarray) -> Chunk:
    return chunk.where(np.isin(np.arange(len(chunk)), rows))


def _first_equal(preprocessor: Preprocessor, chunk: Chunk, rows: np.ndarray, wanted: Batch) -> int | None:
    """Return the first of these rows of the chunk that encodes to `wanted`."""
    if not len(rows):
        return None
    encoded = preprocessor.encode_chunk(_only(chunk, rows), with_target=True)
    kept = rows[encoded.kept]
    made = ArrayRows(encoded.arrays)
    for at, row in enumerate(kept.tolist()):
        batch = made.take(np.array([at]))
        if all(np.array_equal(batch[name], values, equal_nan=True) for name, values in wanted.items()):
            return row
    return None


def _origin(preprocessor: Preprocessor, raw: Chunk, chunk: Chunk, at: int, wanted: Batch) -> RowOrigin:
    present = names.find(preprocessor.stored_columns, chunk.table.column_names)
    texts = {name: scalar_text(chunk.table[own][at]) for name, own in present.items()}
    cells = {name: text for name, text in texts.items() if len(text) <= _LONGEST_VALUE}
    if preprocessor.transform:
        if (source := _row_before_transform(preprocessor, raw, at, wanted)) is None:
            place = f"{preprocessor.transform.function}'s output from {raw.place(0)} on, row {at + 1}"
            return RowOrigin(place, {"file": raw.origin.file, "line": None}, cells)
        chunk = raw
        at = source
    position = chunk.positions[at].as_py()
    if isinstance(position, str):
        return RowOrigin(position, {"file": position, "line": None}, cells)
    return RowOrigin(chunk.place(at), {"file": chunk.origin.file, "line": position}, cells)


def _row_before_transform(preprocessor: Preprocessor, raw: Chunk, at: int, wanted: Batch) -> int | None:
    """Find the raw row by running the user's step on fewer and fewer, as it may drop, add and sort rows."""

    def gives_it(rows: np.ndarray) -> bool:
        made = preprocessor.transformed(_only(raw, rows))
        return _first_equal(preprocessor, made, np.arange(len(made)), wanted) is not None

    with contextlib.suppress(Exception):  # the step may need more rows than that
        if at < len(raw) and gives_it(np.array([at])):
            return at
        rows = np.arange(len(raw))
        while len(rows) > 1:
            first, second = np.array_split(rows, 2)
            rows = first if gives_it(first) else second
        if gives_it(rows):
            return int(rows[0])
    return None
