"""CSV, TSV and their kin. Every field is read as text; what it means is decided over the whole column."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.data.read.formats.data_file import DataFile, Part, TextPiece
from orchestrator.data.read.formats.dialect import STAND_IN, find_dialect, one_byte, with_one_byte
from orchestrator.data.read.formats.encodings import BROKEN_BYTES
from orchestrator.data.read.formats.quoting import Quoting
from orchestrator.data.read.tables.names import header_names
from orchestrator.data.read.tables.pieces import BadRow, Chunk

_UNDECODABLE = "\U0010fffd"


@dataclass(frozen=True)
class DelimitedPiece(TextPiece):
    names: Sequence[str]
    quoted: bool
    comment: str | None = None

    def chunks(self) -> Iterator[Chunk]:
        table, malformed = self._parse()
        lines, malformed_lines = self._line_numbers(table, malformed)
        chunk = Chunk(table, self.origin, pa.array(lines))
        rejected = []
        for row, line in zip(malformed, malformed_lines, strict=True):
            if self._is_record(row.text):
                reason = f"expected {len(self.names)} fields, found {row.actual_columns}"
                rejected.append((line, reason, row.text.replace(STAND_IN, "\t")))
        keep = self._are_records(table, lines)
        for reason, faulty in self._faults(table):
            for index in np.flatnonzero(faulty & keep).tolist():
                rejected.append((lines[index], reason, chunk.bad_row(index, reason).content))
            keep &= ~faulty
        bad_rows = [BadRow(self.origin.place(line), reason, text) for line, reason, text in sorted(rejected)]
        yield replace(chunk.where(keep), rejected=bad_rows)

    def _faults(self, table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each reason to reject parsed rows, with a mask of those rows."""
        yield "the header is repeated here", _all_cells(table, lambda name, cells: pc.equal(cells, name))
        if self.has_broken_bytes:
            are_sound = _all_cells(table, lambda _, cells: pc.invert(pc.match_substring(cells, _UNDECODABLE)))
            yield BROKEN_BYTES, ~are_sound

    def _is_record(self, malformed: str) -> bool:
        if self.comment and malformed.startswith(self.comment):
            return False
        if self.origin.keeps_empty_rows:
            return bool(malformed.strip(" "))
        return bool(malformed.strip(f' \t"{self.origin.delimiter}'))

    def _are_records(self, table: pa.Table, lines: np.ndarray) -> np.ndarray:
        """Return a mask of the parsed rows that are neither empty nor comments."""
        keep = ~_all_cells(table, lambda _, cells: pc.equal(pc.ascii_trim_whitespace(cells), ""))
        if self.origin.keeps_empty_rows and not keep.all():
            # The parser gives empty cells for a blank line too, which is no record.
            keep = np.array([bool(text) for text in self._texts_at(lines)], bool)
        if self.comment:
            # The text decides, as a quoted cell is no comment.
            mark = self.comment.encode()
            keep &= ~np.array([text.startswith(mark) for text in self._texts_at(lines)], bool)
        return keep

    def _texts_at(self, lines: np.ndarray) -> list[bytes]:
        texts = self.data.split(b"\n")
        return [texts[line - self.first_line] for line in lines.tolist()]

    def _parse(self) -> tuple[pa.Table, list[pa.csv.InvalidRow]]:
        data = self.data
        if self.has_broken_bytes:
            data = re.sub("[\udc80-\udcff]", _UNDECODABLE, data.decode(errors="surrogateescape")).encode()
        malformed: list[pa.csv.InvalidRow] = []

        def set_aside(row: pa.csv.InvalidRow) -> str:
            malformed.append(row)
            return "skip"

        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(data) + 1),
            pa.csv.ParseOptions(
                delimiter=self.origin.delimiter,
                quote_char='"' if self.quoted else False,
                newlines_in_values=self.quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string()), check_utf8=False),
        )
        return table, malformed

    def _line_numbers(
        self, table: pa.Table, malformed: Sequence[pa.csv.InvalidRow]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first line of each parsed record, and of each malformed one."""
        parsed = np.ones(len(table) + len(malformed), bool)
        parsed[[row.number - 1 for row in malformed]] = False
        heights = np.ones(len(parsed), np.int64)
        if self.quoted and self.data.count(b"\n") != len(parsed):
            heights[parsed] += sum(pc.count_substring(cells, "\n").to_numpy() for cells in table.columns)
            heights[~parsed] += np.array([row.text.count("\n") for row in malformed], np.int64)
        lines = self.first_line + np.cumsum(heights) - heights
        return lines[parsed], lines[~parsed]


def recognises(file: DataFile) -> bool:
    return not re.match(rb"(?i)\s*<(!doctype|html|\?xml)", file.head)


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[DelimitedPiece]:
    options = file.options
    blocks = file.blocks()
    first = next(blocks, b"")
    dialect = find_dialect(first, file.name, options)
    header = dialect.header
    header.require_names(file.name)
    names = header_names(header.cells, file.name, options.wanted)
    body = first.split(b"\n", dialect.header_lines)[-1]
    comment = dialect.comment_mark(body, options)
    remark = header.remark(file.name)
    if mark := comment or header.comment:
        remark += f" {file.name}: lines that start with {mark!r} are comments (data.comment)."
    separator = dialect.separator
    delimiter = one_byte(separator)
    origin = file.origin("line", delimiter=delimiter, remark=remark.strip(), spreadsheet=True)
    line = dialect.header_lines + 1
    # A blank line stands in for an empty body, so that a file with only a header still has its columns.
    blocks = (with_one_byte(block, separator, options) for block in itertools.chain([body or b"\n"], blocks))
    if comment and separator == "space":
        comment = comment.replace(" ", STAND_IN)
    for data, quoted in Quoting(delimiter, options.quoted).records(blocks, len(names)):
        yield DelimitedPiece(origin, data, line, names, quoted, comment)
        line += data.count(b"\n")


def _all_cells(table: pa.Table, holds: Callable[[str, pa.ChunkedArray], pa.ChunkedArray]) -> np.ndarray:
    rows = np.ones(len(table), bool)
    for name, cells in zip(table.column_names, table.columns, strict=True):
        rows &= holds(name, cells).to_numpy()
        if not rows.any():
            break
    return rows
