"""CoNLL: a word and its tags on each line, and an empty line after each sentence. A sentence is one row."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from orchestrator.data.read.formats.data_file import DataFile, Part, TextPiece
from orchestrator.data.read.formats.encodings import BROKEN_BYTES
from orchestrator.data.read.tables.pieces import CHUNK_ROWS, MOST_FIELD_BYTES, BadRow, Chunk, Piece
from orchestrator.errors import UserError

WORDS = "words"
TAGS = "tags"
_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_UNIVERSAL = ("id", WORDS, "lemma", TAGS, "xpos", "feats", "head", "deprel", "deps", "misc")
_SENTENCE_END = re.compile(rb"\n[ \r]*\n")

Lines = list[tuple[int, list[str]]]  # each with its number and its fields


@dataclass(frozen=True)
class ConllPiece(TextPiece):
    names: Sequence[str]

    def chunks(self) -> Iterator[Chunk]:
        sentences = _sentences(self.data, self.first_line, len(self.names))
        yield self._chunk(itertools.islice(sentences, CHUNK_ROWS))
        while part := list(itertools.islice(sentences, CHUNK_ROWS)):
            yield self._chunk(part)

    def _chunk(self, sentences: Iterable[Lines]) -> Chunk:
        kept = []
        rejected = []
        for lines in sentences:
            if bad_row := self._first_fault(lines):
                rejected.append(bad_row)
            else:
                kept.append(lines)
        columns = {}
        for index, name in enumerate(self.names):
            cells = [[fields[index] for _, fields in lines] for lines in kept]
            columns[name] = pa.array(cells, pa.list_(pa.string()))
        first_lines = pa.array([lines[0][0] for lines in kept], pa.int64())
        return Chunk(pa.table(columns), self.origin, first_lines, rejected)

    def _first_fault(self, lines: Lines) -> BadRow | None:
        for number, fields in lines:
            if len(fields) != len(self.names):
                reason = f"expected {len(self.names)} fields, a word and its tags, and found {len(fields)}"
            elif self.has_broken_bytes and "\ufffd" in "".join(fields):
                reason = BROKEN_BYTES
            else:
                continue
            content = "\n".join("\t".join(fields) for _, fields in lines)
            return BadRow(self.origin.place(number), reason, content)
        return None


def recognises(file: DataFile) -> bool:
    """Recognise the file only for a target of tags. To any other run, it is a table with empty lines."""
    suffixes = {suffix.lower() for suffix in file.path.suffixes}
    if file.options.target_kind != "tags" or ".csv" in suffixes:
        return False
    return bool(suffixes & _SUFFIXES or _SENTENCE_END.search(file.head.strip()))


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    names, target = _names(file)
    origin = file.origin("line", target=target)
    line = 1
    rest = b""
    for block in file.blocks():
        data = rest + block
        end = max((match.end() for match in _SENTENCE_END.finditer(data)), default=0)
        if end:
            yield ConllPiece(origin, data[:end], line, names)
        line += data.count(b"\n", 0, end)
        rest = data[end:]
        if len(rest) > MOST_FIELD_BYTES:
            raise UserError(
                f"{origin.place(line)}: the sentence does not end.\nPut an empty line after each."
            )
    if rest.strip():
        yield ConllPiece(origin, rest, line, names)


def _names(file: DataFile) -> tuple[Sequence[str], str | None]:
    """Return the fields' names, and that of the tags. Words and tags get the names that the run asks for."""
    options = file.options
    if options.columns:
        return options.columns, options.columns[-1]
    names = _usual_names(file.head)
    target = TAGS
    if options.target and options.target not in names:
        target = options.target
    words = next((name for name in options.wanted if name not in (*names, options.target)), WORDS)
    renamed = [{WORDS: words, TAGS: target}.get(name, name) for name in names]
    return renamed, target if TAGS in names else None


def _usual_names(head: bytes) -> Sequence[str]:
    text = head.decode(errors="replace").split("\n")
    widths = Counter(len(_fields(line)) for line in text if line.strip() and not line.startswith("#"))
    width = max(widths, key=widths.__getitem__, default=1)
    sentences = list(_sentences(head, 1, width))
    # Most lines decide, so that one damaged number does not turn the numbers into the words.
    is_numbered = (
        width > 1
        and _mostly([lines[0][1][0] == "1" for lines in sentences])
        and _mostly([fields[0].isdecimal() for lines in sentences for _, fields in lines])
    )
    if is_numbered and width == len(_UNIVERSAL):
        return _UNIVERSAL
    names = [f"column_{position}" for position in range(1, width + 1)]
    names[-1] = TAGS
    names[int(is_numbered)] = WORDS
    return names


def _mostly(truths: Sequence[bool]) -> bool:
    return sum(truths) >= 0.7 * len(truths)


def _fields(line: str) -> list[str]:
    """Split a line. With tabs between the fields, a word may be a space."""
    if "\t" in line:
        return line.rstrip("\r").split("\t")
    return re.findall(r"[^ \r]+", line)


def _sentences(data: bytes, first_line: int, width: int) -> Iterator[Lines]:
    lines: Lines = []
    for number, line in enumerate(data.decode(errors="replace").split("\n"), first_line):
        if not line.strip():
            if lines:
                yield lines
            lines = []
            continue
        fields = _fields(line)
        may_be_comment = not lines and line.startswith("#")
        if may_be_comment and (len(fields) != width or line.startswith("## ") or " = " in line):
            continue
        # CoNLL-U has lines such as 1-2 and 1.1, which are no words of their own.
        if width == len(_UNIVERSAL) and re.fullmatch(r"\d+[-.]\d+", fields[0]):
            continue
        if fields[0] != "-DOCSTART-":
            lines.append((number, fields))
    if lines:
        yield lines
