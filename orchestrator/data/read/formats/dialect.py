"""The dialect of a delimited file: its separator, its header and the mark of its comments."""

import re
from dataclasses import dataclass, replace

from orchestrator.config.data import DELIMITERS
from orchestrator.data.read.tables.header import HEAD_ROWS, Header, find_header, usual_width
from orchestrator.data.read.tables.pieces import ReadOptions

# Stands in for a separator that is not one byte long, as Arrow's parser needs.
STAND_IN = "\x1e"
_NO_DELIMITER = "\x1f"
# The likelier first: a comma also turns up inside the fields of files that use one of the others.
_CANDIDATES = ("\t", ";", "|", ",")
# Tried only where those do not give the columns that are asked for.
_RARER_CANDIDATES = ("::", "space")


@dataclass(frozen=True)
class Dialect:
    """One way to read the first rows.

    Attributes:
        header_lines: The number of lines before the first row of data.
        regularity: The share of the rows that are as wide as the header.
        is_usual_width: Whether no other width is more common than the header's.
    """

    separator: str
    header: Header
    header_lines: int
    regularity: float
    is_usual_width: bool

    def score(self) -> tuple[float, ...]:
        header = self.header
        return header.hits, len(header.cells) > 1, self.regularity, self.is_usual_width, -header.titles

    def comment_mark(self, body: bytes, options: ReadOptions) -> str | None:
        """Return what comments among the rows start with. Text may start with #, so a space must follow."""
        if options.comment == "none":
            return None
        if options.comment:
            return options.comment
        if self.header.comment:
            return f"{self.header.comment} "
        width = len(self.header.cells)
        if width > 1 and (body.startswith(b"# ") or b"\n# " in body):
            # With no comment above the header, such lines are comments only if none of them could be a row.
            marked = with_one_byte(b"".join(re.findall(rb"(?m)^# .*\n", body)), self.separator, options)
            widths = {line.count(one_byte(self.separator).encode()) + 1 for line in marked.splitlines()}
            if self.separator == "space" or (max(widths) < width and b'"' not in body):
                return "# "
        return None


def find_dialect(block: bytes, file: str, options: ReadOptions) -> Dialect:
    """Return the dialect in which the first rows look most like a table."""
    second_line_end = block.find(b"\n", block.find(b"\n") + 1)
    end = max(block.rfind(b"\n", 0, 200_000), second_line_end) + 1
    head = block[: end or None]

    def tried(separator: str) -> Dialect:
        text = with_one_byte(head, separator, options).decode(errors="replace")
        rows, ends = _split_rows(text, one_byte(separator), options.quoted is not False)
        header = find_header(rows, file, options)
        width = len(header.cells)
        fits = [len(row) == width for row in rows[header.end :] if "".join(row).strip()]
        regularity = round(sum(fits) / len(fits), 1) if fits else 1
        return Dialect(separator, header, ends[header.end], regularity, usual_width(rows) == width)

    given = DELIMITERS.get(options.delimiter or "", options.delimiter)
    if given and (given == "space" or given.encode() in head):
        best = tried(given)
    else:
        best = max(map(tried, _CANDIDATES), key=Dialect.score)
        if best.header.hits < len(set(options.wanted)):
            for rarer in map(tried, _RARER_CANDIDATES):
                if rarer.regularity >= 0.9 and rarer.header.hits > best.header.hits:
                    best = rarer
    if len(best.header.cells) > 1:
        return best
    return replace(best, separator=_NO_DELIMITER)


def one_byte(separator: str) -> str:
    if len(separator.encode()) == 1:
        return separator
    return STAND_IN


def with_one_byte(block: bytes, separator: str, options: ReadOptions) -> bytes:
    """Replace a longer separator by its stand-in, except within quoted fields."""
    if one_byte(separator) == separator:
        return block
    pattern = edge = re.escape(separator.encode())
    if separator == "space":
        # The look-behind keeps a long run of spaces from being tried at each of its positions.
        block = re.sub(rb"(?m)^[ \t]+|(?<![ \t])[ \t]+$", b"", block)
        pattern = rb"[ \t]+"
        edge = rb"[ \t]"
    parts = [block]
    if options.quoted is not False and b'"' in block:
        parts = re.split(rb'(?m)((?:^|(?<=%s))"(?:[^"\n]|"")*+"(?=%s|$))' % (edge, edge), block)
    parts[::2] = [re.sub(pattern, STAND_IN.encode(), part) for part in parts[::2]]
    return b"".join(parts)


def _split_rows(head: str, delimiter: str, quoted: bool) -> tuple[list[list[str]], list[int]]:
    """Return the first rows' cells, and the number of lines before each row and after the last."""
    escaped = re.escape(delimiter)
    enclosed = r' *"((?:[^"]++|"")*+)" *' if quoted else "((?!))"
    rows = []
    ends = [0]
    row = []
    lines = 0
    for match in re.finditer(rf"(?:{enclosed}|([^{escaped}\n]*+))([{escaped}\n])", head):
        if match[1] is None:
            row.append(match[2])
        else:
            row.append(match[1].replace('""', '"'))
        lines += match[0].count("\n")
        if match[3] == "\n":
            rows.append(row)
            ends.append(lines)
            row = []
            if len(rows) == HEAD_ROWS:
                break
    return rows, ends
