"""ARFF, the format of Weka and OpenML. Its rows are rewritten as CSV a block at a time.

SciPy's reader is not used: it holds the whole file, and refuses text attributes and sparse rows.
"""

import io
import itertools
import re
from collections.abc import Iterator

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.delimited import DelimitedPiece
from orchestrator.data.read.tables.names import MOST_COLUMNS, header_names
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
    attributes, line, body = _read_header(blocks, file.name)
    columns = header_names([name for name, _ in attributes], file.name, file.options.wanted)
    types = [declared for _, declared in attributes]
    kinds = {name: "category" for name, declared in zip(columns, types, strict=True) if declared[0] == "{"}
    origin = file.origin("line", delimiter=",", kinds=kinds)
    # What a sparse row leaves out is 0, which for a nominal attribute is its first value.
    zeros = [_unquoted(_values(declared.strip("{}"))[0]) if declared[0] == "{" else "0" for declared in types]
    for block in itertools.chain([body or b"\n"], blocks):
        if re.search(rb"""['"{%?]""", block):
            rows = block.decode(errors="surrogateescape").split("\n")[:-1]
            block = "".join(_as_csv(row.strip(), zeros) for row in rows).encode(errors="surrogateescape")
        yield DelimitedPiece(origin, block, line, columns, quoted=True)
        line += block.count(b"\n")


def _read_header(blocks: Iterator[bytes], file: str) -> tuple[list[tuple[str, str]], int, bytes]:
    """Each attribute's name and type, the number of the first line of data, and the rest of its block."""
    attributes, number = list[tuple[str, str]](), 0
    for block in blocks:
        for line in (lines := io.BytesIO(block)):
            text, number = line.decode(errors="replace").strip(), number + 1
            attribute = _ATTRIBUTE.fullmatch(text)
            if attribute and not attribute[2].lower().startswith("relational"):
                attributes.append((_unquoted(attribute[1]), attribute[2]))
            elif attributes and text.lower().startswith("@data"):
                return attributes, number + 1, lines.read()
            elif text and not text.lower().startswith(("%", "@relation")):
                raise UserError(
                    f"{file}, line {number}: this is no flat ARFF attribute: {text[:60]!r}.\n"
                    "Mend the line, or save the table as CSV."
                )
            if len(attributes) > MOST_COLUMNS:
                header_names([name for name, _ in attributes], file)  # refuses so many
    raise UserError(f"{file} is an ARFF file without a @data line.\nCopy or download it again.")


def _as_csv(row: str, zeros: list[str]) -> str:
    if not row or row[0] == "%":
        return "\n"
    if row[0] == "{" and row[-1] == "}":
        cells = list(zeros)
        for entry in filter(None, _values(row[1:-1])):
            index, *value = entry.split(None, 1)
            if not (value and index.isdecimal() and int(index) < len(cells)):
                # One field too many makes it a bad row, with its line.
                return ",".join(map(_csv_field, [row, *zeros])) + "\n"
            cells[int(index)] = _unquoted(value[0])
    else:
        cells = list(map(_unquoted, _values(row)))
    return ",".join(map(_csv_field, cells)) + "\n"


def _values(row: str) -> list[str]:
    values = [value.strip() for value in _VALUE.findall(row)]
    # The pattern also matches the nothing at the end.
    return values if len(values) == 1 or row.endswith(",") else values[:-1]


def _unquoted(value: str) -> str:
    if not re.fullmatch(_QUOTED, value):
        return "" if value == "?" else value
    return re.sub(r"\\(.)", lambda escape: " " if escape[1] in "nrt" else escape[1], value[1:-1])


def _csv_field(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
