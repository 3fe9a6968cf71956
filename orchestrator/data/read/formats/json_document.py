"""One JSON document: an array of objects, an object that wraps such arrays, or a form that pandas writes."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ijson

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.json_lines import STRAY_LINES, flat_record, records_table
from orchestrator.data.read.tables.names import MOST_COLUMNS, folded, header_names
from orchestrator.data.read.tables.pieces import (
    MOST_FIELD_BYTES,
    ParsedPiece,
    Piece,
    batched,
    memory_pieces,
    numbered,
)
from orchestrator.data.read.tables.split_names import split_in
from orchestrator.errors import UserError
from orchestrator.terminal import listed

MOST_DEPTH = 200
_STRETCH_ROWS = 1024
_PART_BYTES = 65_536
_DEEPEST_WRAPPING = 3
# Text, and what lies between it, up to one of the constants that Python writes and JSON does not have.
_UP_TO_CONSTANT = re.compile(rb'((?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?=\d))*+)(NaN|-?Infinity)?', re.DOTALL)

_UNEVEN_COLUMNS = "its columns do not have the same rows in the same order"
_STARTS = ("start_map", "start_array")
_ENDS = ("end_map", "end_array")

Record = dict[str, Any]
Form = tuple[str | None, Iterable[Any]]  # records, and their split if the document names it


@dataclass
class _Outline:
    """What one pass over a document shows, without its values. Places are dotted keys.

    Attributes:
        members: The first parser event of each top-level member, for as many as a table may have columns.
        inner: The first keys within the top-level members.
        arrays: For each array outside other arrays, the first event of its first item.
        lengths: The length of each such array.
        keys: The keys of each such array's first item.
    """

    documents: int = 0
    members: dict[str, str] = field(default_factory=dict)
    inner: dict[str, None] = field(default_factory=dict)
    arrays: dict[str, str] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tables(self) -> list[str]:
        """The places of the arrays of objects."""
        return [place for place, event in self.arrays.items() if event == "start_map"]


def recognises(file: DataFile) -> bool:
    return re.match(STRAY_LINES + rb'(\{\s*["}]|\[\s*[{[])', file.head) is not None


def read(file: DataFile) -> Iterator[Part]:
    if re.match(rb"\s*\[\s*\{", file.head):
        yield None, _array_pieces(file)
        return
    with _explained(file):
        forms = _forms(file, _outline(file))
    for split, records in forms:
        yield split, _pieces(records, file)


def _array_pieces(file: DataFile) -> Iterator[Piece]:
    """Read an array of objects whole, so that each column has one type."""
    with _explained(file):
        records = list(map(flat_record, json.loads(b"".join(file.text()).rstrip(b"\x1a"))))
    yield from memory_pieces(numbered(records_table(records, file.name), file.origin("item", sparse=True)))


def _forms(file: DataFile, outline: _Outline) -> list[Form]:
    """Return the records of each split. The wanted columns decide between two ways to read a document."""
    members = outline.members
    arrays = outline.arrays
    wanted = _top_names(file.options.wanted)

    def hits(keys: Iterable[str]) -> int:
        return len(wanted & _top_names(keys))

    if "" in arrays:
        return [(None, _named_rows(_items(file, "item"), file.options.columns, file))]
    scalars = [key for key, event in members.items() if event not in _STARTS]
    tables = {place: hits(outline.keys[place]) for place in outline.tables}
    best = max(tables.values(), default=0)
    events = set(members.values())
    if outline.documents > 1 or hits(scalars) > best:
        records = _items(file, "")
    elif "columns" in arrays and arrays.get("data") == "start_array":
        records = _named_rows(_items(file, "data.item"), next(_items(file, "columns")), file)
    elif tables and best >= hits(members):
        return _wrapped(file, [place for place in tables if tables[place] == best], outline)
    elif events == {"start_map"}:
        are_row_numbers = not hits(members) and all(map(str.isdecimal, members))
        if are_row_numbers or hits(outline.inner) > hits(members):
            records = (row for _, row in ijson.kvitems(_source(file), "", use_float=True))
        else:
            records = _transposed(file)
    elif events == {"start_array"} and len(set(outline.lengths.values())) == 1:
        records = _transposed(file)
    else:
        records = _items(file, "")
    return [(None, records)]


def _top_names(keys: Iterable[str]) -> set[str]:
    return {folded(key.partition(".")[0]) for key in keys}


def _wrapped(file: DataFile, places: list[str], outline: _Outline) -> list[Form]:
    """Return the records of arrays within an object. `places` are those that have the wanted columns."""
    if "train" in map(split_in, places):
        places = list(filter(split_in, outline.tables))
    elif len(places) > 1 and file.options.wanted:
        raise UserError(
            f"{file.name} holds several lists of rows: {listed(places, 10)}.\n"
            "Name columns that only one of them has with data.inputs, or save that list in a file of its own."
        )
    else:
        places = [max(places, key=outline.lengths.__getitem__)]
    others = [f"{file.name}: {place}" for place in outline.tables if place not in (*places, "schema.fields")]
    file.findings.leave_out(others, "other lists than the rows")
    return [(split_in(place) if len(places) > 1 else None, _items(file, f"{place}.item")) for place in places]


def _outline(file: DataFile) -> _Outline:
    outline = _Outline()
    # The key within each open object, and None for each open array.
    path: list[str | None] = []
    # The place and the depth of the open array that lies in no other.
    place = ""
    depth = -1
    for event, value in ijson.basic_parse(_source(file), use_float=True, multiple_values=True):
        if event == "map_key":
            path[-1] = value
            if len(path) == depth + 1 and outline.lengths[place] == 1:
                outline.keys[place].append(value)
            elif len(path) == 2 and len(outline.inner) <= MOST_COLUMNS:
                outline.inner[value] = None
            continue
        if event in _ENDS:
            if len(path) == depth:
                depth = -1
            path.pop()
            continue
        if not path:
            outline.documents += 1
        elif len(path) == depth:
            outline.arrays[place] = outline.arrays[place] or event
            outline.lengths[place] += 1
        elif len(path) == 1 and len(outline.members) <= MOST_COLUMNS:
            outline.members[path[0] or ""] = event
        if event == "start_map":
            path.append("")
        elif event == "start_array":
            if None not in path and len(path) <= _DEEPEST_WRAPPING and len(outline.arrays) <= MOST_COLUMNS:
                place = ".".join(map(str, path))
                depth = len(path) + 1
                outline.arrays[place] = ""
                outline.lengths[place] = 0
                outline.keys[place] = []
            path.append(None)
        if len(path) > MOST_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
    return outline


def _items(file: DataFile, prefix: str) -> Iterator[Any]:
    yield from ijson.items(_source(file), prefix, use_float=True, multiple_values=True)


def _named_rows(rows: Iterator[Any], columns: Sequence[Any] | None, file: DataFile) -> Iterator[Record]:
    """Turn rows that are arrays into records. Without `columns`, the first row must name them."""
    if columns is None:
        columns = next(rows, [])
        if not isinstance(columns, list) or not all(isinstance(name, str) for name in columns):
            raise UserError(f"The rows of {file.name} have no names.\nGive them with data.columns=[a,b,...].")
    keys = header_names(list(map(str, columns)), file.name, file.options.wanted)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(keys):
            raise ValueError(f"row {number} is not an array of {len(keys)} values")
        yield dict(zip(keys, row, strict=True))


def _transposed(file: DataFile) -> Iterator[Record]:
    """Yield the rows of a document that lists column after column. The columns wait in a file."""
    with tempfile.TemporaryFile(dir=file.scratch) as spill:
        starts: dict[str, list[int]] = {}
        for column, cells in itertools.groupby(_cells(file), lambda cell: cell[0]):
            if len(starts) == MOST_COLUMNS:
                raise ValueError(f"it has more columns than the limit of {MOST_COLUMNS:,}")
            while stretch := [cell[1:] for cell in itertools.islice(cells, _STRETCH_ROWS)]:
                starts.setdefault(column, []).append(spill.tell())
                spill.write(json.dumps(stretch).encode() + b"\n")
        for positions in itertools.zip_longest(*starts.values()):
            stretches = []
            for position in positions:
                if position is None:
                    raise ValueError(_UNEVEN_COLUMNS)
                spill.seek(position)
                stretches.append(json.loads(spill.readline()))
            if len({tuple(key for key, _ in stretch) for stretch in stretches}) > 1:
                raise ValueError(_UNEVEN_COLUMNS)
            for cells_of_row in zip(*stretches, strict=True):
                yield {column: value for column, (_, value) in zip(starts, cells_of_row, strict=True)}


def _cells(file: DataFile) -> Iterator[tuple[str, str | None, Any]]:
    """Yield each cell's column, its row's key if the column is an object, and its value."""
    depth = 0
    column = ""
    key = None
    builder = ijson.ObjectBuilder()
    for event, value in ijson.basic_parse(_source(file), use_float=True):
        if event in _ENDS:
            depth -= 1
        if event == "map_key" and depth == 1:
            column = value
            key = None
        elif event == "map_key" and depth == 2:
            key = value
        elif depth >= 2:
            builder.event(event, value)
            if depth == 2 and event not in _STARTS:
                yield column, key, builder.value
                builder = ijson.ObjectBuilder()
        if event in _STARTS:
            depth += 1


def _pieces(records: Iterable[Any], file: DataFile) -> Iterator[Piece]:
    first = 1
    origin = file.origin("item", sparse=True)
    with _explained(file):
        for batch in batched(map(flat_record, records), lambda record: len(repr(record))):
            yield ParsedPiece(numbered(records_table(batch, file.name), origin, first))
            first += len(batch)


def _source(file: DataFile) -> Any:
    return ijson.from_iter(_strict_json(file))


def _strict_json(file: DataFile) -> Iterator[bytes]:
    """Yield the text in small parts, with null for NaN and the infinities."""
    rest = b""
    for data in file.text():
        data = rest + data.rstrip(b"\x1a")
        position = 0
        while (match := _UP_TO_CONSTANT.match(data, position)) and match.end() > position:
            text = match[1]
            # The parser keeps all the events of one part in memory.
            for start in range(0, len(text), _PART_BYTES):
                yield text[start : start + _PART_BYTES]
            if match[2]:
                yield b"null"
            position = match.end()
        rest = data[position:]
        if len(rest) > MOST_FIELD_BYTES:
            raise ValueError(
                f"it is damaged, or has a text longer than the limit of {MOST_FIELD_BYTES:,} bytes"
            )
    if rest:
        yield rest


@contextmanager
def _explained(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, ijson.JSONError) as error:
        cause = str(error)
        if isinstance(error.args[0], bytes):
            cause = error.args[0].decode(errors="replace")
        raise UserError(
            f"{file.name} is not JSON that holds a table: {cause.splitlines()[0].rstrip('.')}.\n"
            "Mend it, or save it as JSON Lines."
        ) from None
