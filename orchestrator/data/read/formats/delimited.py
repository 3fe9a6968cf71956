"""CSV, TSV and their kin. Every field is read as text; what it means is decided over the whole column."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.config.data import DELIMITERS
from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.encodings import is_utf8
from orchestrator.data.read.formats.quoting import Quoting
from orchestrator.data.read.tables.header import HEAD_ROWS, Header, find_header, usual_width
from orchestrator.data.read.tables.names import header_names
from orchestrator.data.read.tables.pieces import BadRow, Chunk, Origin, ReadOptions

# The likelier first: a comma also turns up inside the fields of files that use one of the others.
_CANDIDATES = ("\t", ";", "|", ",")
# Tried only where those do not give the columns that are asked for.
_RARER_CANDIDATES = ("::", "space")
# Stands in for a delimiter that is not one byte long, as Arrow's parser needs.
_STAND_IN = "\x1e"
_NO_DELIMITER = "\x1f"
_UNDECODABLE = "\U0010fffd"


@dataclass(frozen=True)
class DelimitedPiece:
    origin: Origin
    data: bytes
    first_line: int
    names: Sequence[str]
    quoted: bool
    comment: str | None = None

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        damaged = not is_utf8(self.data)
        data = self.data
        if damaged:
            data = re.sub("[\udc80-\udcff]", _UNDECODABLE, data.decode(errors="surrogateescape")).encode()
        table, malformed = self._parse(data)
        lines, malformed_lines = self._line_numbers(table, malformed)
        rejected = [
            (
                line,
                f"expected {len(self.names)} fields, found {row.actual_columns}",
                row.text.replace(_STAND_IN, "\t"),
            )
            for row, line in zip(malformed, malformed_lines, strict=True)
            if self._is_record(row.text) and not (self.comment and row.text.startswith(self.comment))
        ]
        chunk = Chunk(table, self.origin, pa.array(lines))
        faults = {"the header is repeated here": _all_cells(table, lambda name, cells: pc.equal(cells, name))}
        if damaged:
            faults["it holds bytes that the file's encoding does not allow"] = ~_all_cells(
                table, lambda _, cells: pc.invert(pc.match_substring(cells, _UNDECODABLE))
            )
        keep = ~_all_cells(table, lambda _, cells: pc.equal(pc.ascii_trim_whitespace(cells), ""))
        if self.origin.keeps_empty_rows and not keep.all():
            keep = ~self._are_blank(lines)
        if self.comment:
            keep &= ~self._are_comments(lines)
        for reason, faulty in faults.items():
            for row in np.flatnonzero(faulty & keep).tolist():
                rejected.append((lines[row], reason, chunk.bad_row(row, reason).content))
            keep &= ~faulty
        bad_rows = [BadRow(self.origin.place(line), reason, text) for line, reason, text in sorted(rejected)]
        yield replace(chunk.where(keep), rejected=bad_rows).select(columns)

    def _is_record(self, malformed: str) -> bool:
        if self.origin.keeps_empty_rows:
            return bool(malformed.strip(" "))
        return bool(malformed.strip(f' \t"{self.origin.delimiter}'))

    def _are_blank(self, lines: np.ndarray) -> np.ndarray:
        """Tell which of these lines have nothing on them. The parser gives those empty cells too."""
        texts = self.data.split(b"\n")
        return np.array([not texts[line - self.first_line] for line in lines.tolist()], bool)

    def _are_comments(self, lines: np.ndarray) -> np.ndarray:
        """Of the records that start at these lines. The text decides, as a quoted cell is no comment."""
        assert self.comment
        texts, mark = self.data.split(b"\n"), self.comment.encode()
        return np.array([texts[line - self.first_line].startswith(mark) for line in lines.tolist()], bool)

    def _parse(self, data: bytes) -> tuple[pa.Table, list[pa.csv.InvalidRow]]:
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
        """The first line of each parsed record, and of each malformed one."""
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
    blocks, options = file.blocks(), file.options
    first = next(blocks, b"")
    separator, header, skipped_lines = _dialect(first, file.name, options)
    header.require_names(file.name)
    names = header_names(header.cells, file.name, options.wanted)
    body = first.split(b"\n", skipped_lines)[-1]
    comment, remark = _comment(body, separator, header, options), header.remark(file.name)
    if comment or header.comment:
        remark += (
            f" {file.name}: lines that start with {comment or header.comment!r} are comments (data.comment)."
        )
    delimiter = _one_byte(separator)
    origin = file.origin("line", delimiter=delimiter, remark=remark.strip(), spreadsheet=True)
    line = skipped_lines + 1
    # A blank line stands in for an empty body, so that a file with only a header still has its columns.
    blocks = (_with_one_byte(block, separator, options) for block in itertools.chain([body or b"\n"], blocks))
    if comment and separator == "space":
        comment = comment.replace(" ", _STAND_IN)
    for data, quoted in Quoting(delimiter, options.quoted).records(blocks, len(names)):
        yield DelimitedPiece(origin, data, line, names, quoted, comment)
        line += data.count(b"\n")


def _comment(body: bytes, separator: str, header: Header, options: ReadOptions) -> str | None:
    """What the comment lines among the rows start with. Text may start with #, so a space must follow."""
    if options.comment:
        return None if options.comment == "none" else options.comment
    if header.comment:
        return f"{header.comment} "
    if len(header.cells) > 1 and (body.startswith(b"# ") or b"\n# " in body):
        # With no comment above the header, such lines are comments only if none of them could be a row.
        lines = _with_one_byte(b"".join(re.findall(rb"(?m)^# .*\n", body)), separator, options).splitlines()
        widths = {line.count(_one_byte(separator).encode()) + 1 for line in lines}
        if separator == "space" or (max(widths) < len(header.cells) and b'"' not in body):
            return "# "
    return None


def _one_byte(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _STAND_IN


def _with_one_byte(block: bytes, separator: str, options: ReadOptions) -> bytes:
    """With a longer separator replaced, but for within quoted fields."""
    if _one_byte(separator) == separator:
        return block
    pattern = re.escape(separator.encode())
    if separator == "space":
        # The look-behind keeps a long run of spaces from being tried at each of its positions.
        block, pattern = re.sub(rb"(?m)^[ \t]+|(?<![ \t])[ \t]+$", b"", block), rb"[ \t]+"
    edge = rb"[ \t]" if separator == "space" else pattern
    parts = [block]
    if options.quoted is not False and b'"' in block:
        parts = re.split(rb'(?m)((?:^|(?<=%s))"(?:[^"\n]|"")*+"(?=%s|$))' % (edge, edge), block)
    parts[::2] = [re.sub(pattern, _STAND_IN.encode(), part) for part in parts[::2]]
    return b"".join(parts)


def _dialect(block: bytes, file: str, options: ReadOptions) -> tuple[str, Header, int]:
    """The separator under which the first rows look most like a table, its header, and the lines up to it."""
    end = max(block.rfind(b"\n", 0, 200_000), block.find(b"\n", block.find(b"\n") + 1)) + 1
    head = block[: end or None]

    def tried(separator: str) -> tuple[tuple[float, ...], str, Header, int]:
        text = _with_one_byte(head, separator, options).decode(errors="replace")
        rows, ends = _split_rows(text, _one_byte(separator), options.quoted is not False)
        header = find_header(rows, file, options)
        body = [row for row in rows[header.end :] if "".join(row).strip()]
        width = len(header.cells)
        regular = sum(len(row) == width for row in body) / len(body) if body else 1
        score = (header.hits, width > 1, round(regular, 1), usual_width(rows) == width, -header.titles)
        return score, separator, header, ends[header.end]

    given = DELIMITERS.get(options.delimiter or "", options.delimiter)
    is_given = given and (given == "space" or given.encode() in head)
    best = max(map(tried, [given] if given and is_given else _CANDIDATES), key=lambda dialect: dialect[0])
    if not is_given and best[2].hits < len(set(options.wanted)):
        for rarer in map(tried, _RARER_CANDIDATES):
            is_regular = rarer[0][2] >= 0.9
            best = rarer if is_regular and rarer[2].hits > best[2].hits else best
    _, separator, header, lines = best
    return separator if len(header.cells) > 1 else _NO_DELIMITER, header, lines


def _split_rows(head: str, delimiter: str, quoted: bool) -> tuple[list[list[str]], list[int]]:
    """The first rows' cells, and the number of lines before each row and after the last."""
    escaped = re.escape(delimiter)
    enclosed = r' *"((?:[^"]++|"")*+)" *' if quoted else "((?!))"
    cell = re.compile(rf"(?:{enclosed}|([^{escaped}\n]*+))([{escaped}\n])")
    rows: list[list[str]] = []
    ends, row, lines = [0], [], 0
    for match in cell.finditer(head):
        row.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        lines += match[0].count("\n")
        if match[3] == "\n":
            rows.append(row)
            ends.append(lines)
            row = []
            if len(rows) == HEAD_ROWS:
                break
    return rows, ends


def _all_cells(table: pa.Table, holds: Callable[[str, pa.ChunkedArray], pa.ChunkedArray]) -> np.ndarray:
    rows = np.ones(len(table), bool)
    for name, cells in zip(table.column_names, table.columns, strict=True):
        rows &= holds(name, cells).to_numpy()
        if not rows.any():
            break
    return rows
