"""JSON Lines: one object a line."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from orchestrator.data.read.formats.data_file import DataFile, Part, TextPiece
from orchestrator.data.read.tables.arrays import MOST_ARROW_DEPTH, by_column, cells_to_arrow
from orchestrator.data.read.tables.names import header_names
from orchestrator.data.read.tables.pieces import MOST_FIELD_BYTES, BadRow, Chunk, numbered

# JSON below a comment or in a Markdown fence is still JSON, and gets the messages for it.
STRAY_LINES = rb"(?:\s*+(?://|```).*+)*+\s*+"
# A bracket as the step in depth that it makes, and a line's end as 0.
_AS_STEPS = bytes.maketrans(b"[{]}\n", bytes([1, 1, 255, 255, 0]))
_NO_STEPS = bytes(set(range(256)) - set(b"[{]}\n"))


class JsonPiece(TextPiece):
    def chunks(self) -> Iterator[Chunk]:
        yield self._read_at_once() or self._read_by_line()

    def _read_at_once(self) -> Chunk | None:
        """Parse with Arrow. Return None if a line is at fault, or a column holds values of two types."""
        if self.has_broken_bytes or not _are_shallow_objects(self.data):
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
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        table = table.rename_columns(header_names(table.column_names, self.origin.file))
        return numbered(table, self.origin, self.first_line)

    def _read_by_line(self) -> Chunk:
        records = []
        lines = []
        rejected = []
        for line, data in enumerate(self.data.split(b"\n"), self.first_line):
            if not data.strip():
                continue
            try:
                records.append(flat_record(json.loads(data.decode())))
                lines.append(line)
            except (ValueError, RecursionError) as error:
                reason = f"it is not a JSON object ({getattr(error, 'msg', error)})"
                rejected.append(BadRow(self.origin.place(line), reason, data.decode(errors="replace")))
        table = records_table(records, self.origin.file)
        return Chunk(table, self.origin, pa.array(lines, pa.int64()), rejected)


def _are_shallow_objects(data: bytes) -> bool:
    """Return whether Arrow can take these lines. It ends the process at `null`, and at very deep nesting."""
    plain_objects = data.startswith(b"{") + data.count(b"\n{")
    if plain_objects != data.count(b"\n") and re.search(rb"(?m)^[ \t]*+[^{]", data):
        return False
    # Brackets within text count too.
    marks = np.frombuffer(data.translate(_AS_STEPS, _NO_STEPS), np.int8)
    depths = marks.cumsum(dtype=np.int32)
    ends = np.flatnonzero(marks == 0)[:-1]
    deepest = np.maximum.reduceat(depths, np.r_[0, ends]) - np.r_[0, depths[ends]]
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
    """Return up to two lines that are not blank, from as much of the text as a row may fill."""
    text = file.head
    if text.strip().count(b"\n") < 2:
        text = b""
        for data in file.text():
            text += data.replace(b"\r", b"\n")
            if len(text) > MOST_FIELD_BYTES:
                break
    return [match[0].strip() for match in itertools.islice(re.finditer(rb"\S.*", text), 2)]


def read(file: DataFile) -> Iterator[Part]:
    yield None, file.line_pieces(JsonPiece, sparse=True)


def flat_record(item: Any) -> dict[str, Any]:
    """Put nested fields under dotted names. Raise `ValueError` for anything but an object."""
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
