"""ARFF, the format of Weka and OpenML. Its rows are rewritten as CSV a block at a time.

SciPy's reader is not used: it holds the whole file, and refuses text attributes and sparse rows.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.delimited import DelimitedPiece
from orchestrator.data.read.tables.names import header_names, require_few_columns
from orchestrator.data.read.tables.pieces import Piece
from orchestrator.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)")
_VALUE = re.compile(rf"\s*+((?:\d+\s++)?(?:{_QUOTED})(?=\s*(?:,|$))|[^,]*+)\s*(?:,|$)")


def recognises(file: DataFile) -> bool:
    return re.match(rb"(?i)(\s*+%.*+)*+\s*@relation\b", file.head) is not None


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    blocks = file.blocks()
    names, types, line, body = _read_header(blocks, file.name)
    columns = header_names(names, file.name, file.options.wanted)
    kinds = {}
    zeros = []
    for name, declared in zip(columns, types, strict=True):
        # What a sparse row leaves out is 0, which for a nominal attribute is its first value.
        if declared[0] == "{":
            kinds[name] = "category"
            zeros.append(_unquoted(_values(declared.strip("{}"))[0]))
        else:
            zeros.append("0")
    origin = file.origin("line", delimiter=",", kinds=kinds)
    for block in itertools.chain([body or b"\n"], blocks):
        if re.search(rb"""['"{%?]""", block):
            rows = block.decode(errors="surrogateescape").split("\n")[:-1]
            block = "".join(_as_csv(row.strip(), zeros) for row in rows).encode(errors="surrogateescape")
        yield DelimitedPiece(origin, block, line, columns, quoted=True)
        line += block.count(b"\n")


def _read_header(blocks: Iterator[bytes], file: str) -> tuple[list[str], list[str], int, bytes]:
    """Return the attributes' names and types, the number of the first line of data, and its block's rest."""
    names = []
    types = []
    number = 0
    for lines in map(io.BytesIO, blocks):
        for line in lines:
            number += 1
            text = line.decode(errors="replace").strip()
            attribute = _ATTRIBUTE.fullmatch(text)
            if attribute and not attribute[2].lower().startswith("relational"):
                names.append(_unquoted(attribute[1]))
                types.append(attribute[2])
                require_few_columns(len(names), file)
            elif names and text.lower().startswith("@data"):
                return names, types, number + 1, lines.read()
            elif text and not text.lower().startswith(("%", "@relation")):
                raise UserError(
                    f"{file}, line {number}: this is no flat ARFF attribute: {text[:60]!r}.\n"
                    "Mend the line, or save the table as CSV."
                )
    raise UserError(f"{file} is an ARFF file without a @data line.\nCopy or download it again.")


def _as_csv(row: str, zeros: list[str]) -> str:
    if not row or row[0] == "%":
        return "\n"
    if row[0] != "{" or row[-1] != "}":
        return _csv_line(map(_unquoted, _values(row)))
    cells = list(zeros)
    for entry in filter(None, _values(row[1:-1])):
        index, *value = entry.split(None, 1)
        if not (value and index.isdecimal() and int(index) < len(cells)):
            # One field too many makes it a bad row, with its line.
            return _csv_line([row, *zeros])
        cells[int(index)] = _unquoted(value[0])
    return _csv_line(cells)


def _values(row: str) -> list[str]:
    values = [value.strip() for value in _VALUE.findall(row)]
    # The pattern also matches the nothing at the end.
    if len(values) == 1 or row.endswith(","):
        return values
    return values[:-1]


def _unquoted(value: str) -> str:
    if value == "?":
        return ""
    if not re.fullmatch(_QUOTED, value):
        return value
    return re.sub(r"\\(.)", lambda escape: " " if escape[1] in "nrt" else escape[1], value[1:-1])


def _csv_line(cells: Iterable[str]) -> str:
    escaped = [cell.replace('"', '""') for cell in cells]
    return '"' + '","'.join(escaped) + '"\n'
