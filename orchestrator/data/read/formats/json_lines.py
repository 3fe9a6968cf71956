"""JSON Lines: one object a line."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.encodings import is_utf8
from orchestrator.data.read.tables.arrays import MOST_ARROW_DEPTH, by_column, cells_to_arrow
from orchestrator.data.read.tables.names import header_names
from orchestrator.data.read.tables.pieces import MOST_FIELD_BYTES, BadRow, Chunk, Origin, Piece, numbered

# JSON below a comment or in a Markdown fence is still JSON, and gets the messages for it.
STRAY_LINES = rb"(?:\s*+(?://|```).*+)*+\s*+"
# A bracket as the step in depth that it makes, and a line's end as 0.
_AS_STEPS = bytes.maketrans(b"[{]}\n", bytes([1, 1, 255, 255, 0]))
_NO_STEPS = bytes(set(range(256)) - set(b"[{]}\n"))


@dataclass(frozen=True)
class JsonPiece:
    origin: Origin
    data: bytes
    first_line: int

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        yield (self._read_at_once() or self._read_by_line()).select(columns)

    def _read_at_once(self) -> Chunk | None:
        """None where Arrow cannot say which line is at fault, or a column holds values of two types."""
        if not is_utf8(self.data) or not _are_shallow_objects(self.data):
            return None
        reading = pa.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1)
        try:
            table = pa.json.read_json(pa.BufferReader(self.data), reading)
            # Arrow takes text that looks like a date for one, and the spelling would be lost.
            dates = [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]
            if dates:
                parsing = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
                respelled = pa.json.read_json(pa.BufferReader(self.data), reading, parsing)
                table = respelled.select(table.column_names)
            # Arrow drops the nulls that come before a list column's first value, and shifts all later lists.
            table.validate(full=True)
        except pa.ArrowException:
            return None
        if len(table) != self.data.count(b"\n"):
            return None
        return numbered(_flat(table, self.origin.file), self.origin, self.first_line)

    def _read_by_line(self) -> Chunk:
        records, lines, rejected = [], [], []
        for line, data in enumerate(self.data.split(b"\n"), self.first_line):
            if not data.strip():
                continue
            try:
                records.append(flat_record(json.loads(data.decode())))
                lines.append(line)
            except (ValueError, RecursionError) as error:
                reason = f"it is not a JSON object ({getattr(error, 'msg', error)})"
                rejected.append(BadRow(self.origin.place(line), reason, data.decode(errors="replace")))
        return Chunk(
            records_table(records, self.origin.file), self.origin, pa.array(lines, pa.int64()), rejected
        )


def _are_shallow_objects(data: bytes) -> bool:
    """Arrow's parser ends the process at a line `null`, and at very deep nesting. Brackets in text count."""
    lines = data.count(b"\n")
    if data.startswith(b"{") + data.count(b"\n{") != lines and re.search(rb"(?m)^[ \t]*+[^{]", data):
        return False
    marks = np.frombuffer(data.translate(_AS_STEPS, _NO_STEPS), np.int8)
    depths = marks.cumsum(dtype=np.int32)
    ends = np.flatnonzero(marks == 0)
    deepest = np.maximum.reduceat(depths, np.r_[0, ends[:-1]]) - np.r_[0, depths[ends[:-1]]]
    return bool(deepest.max() <= MOST_ARROW_DEPTH)


def recognises(file: DataFile) -> bool:
    if not re.match(STRAY_LINES + rb'\{\s*["}]', file.head):
        return False
    lines = _first_lines(file)
    if len(lines) < 2:
        return bool({".jsonl", ".ndjson"} & set(file.path.suffixes))
    # The first line may be a bad row, or open a document with one object a line.
    is_whole = [line.startswith(b"{") and line.endswith(b"}") for line in lines]
    return is_whole[0] or (is_whole[1] and not lines[0].endswith((b"[", b"{")))


def _first_lines(file: DataFile) -> list[bytes]:
    """Up to two that are not blank, from as much of the text as a row may fill."""
    text = file.head
    if text.strip().count(b"\n") < 2:
        text = b""
        for data in file.text():
            text += data.replace(b"\r", b"\n")
            if len(text) > MOST_FIELD_BYTES:
                break
    return [match[0].strip() for match in itertools.islice(re.finditer(rb"\S.*", text), 2)]


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    line, origin = 1, file.origin("line", sparse=True)
    for block in file.blocks():
        yield JsonPiece(origin, block, line)
        line += block.count(b"\n")


def flat_record(item: Any) -> dict[str, Any]:
    """With nested fields under dotted names. Raises `ValueError` for anything but an object."""
    if not isinstance(item, dict):
        raise ValueError(f"found {type(item).__name__}")
    # Half of a surrogate pair is valid JSON, and no valid text: this raises a ValueError for it.
    json.dumps(item, ensure_ascii=False).encode()
    flat: dict[str, Any] = {}
    for name, value in item.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": cell for inner, cell in flat_record(value).items()}
        else:
            flat[name] = value
    return flat


def records_table(records: Sequence[dict[str, Any]], file: str) -> pa.Table:
    columns = by_column(records)
    return pa.table(list(map(cells_to_arrow, columns.values())), header_names(list(columns), file))


def _flat(table: pa.Table, file: str) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table.rename_columns(header_names(table.column_names, file))
