"""CoNLL: a word and its tags on each line, and an empty line after each sentence. A sentence is one row."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.formats.encodings import is_utf8
from orchestrator.data.read.tables.pieces import CHUNK_ROWS, MOST_FIELD_BYTES, BadRow, Chunk, Origin, Piece
from orchestrator.errors import UserError

WORDS, TAGS = "words", "tags"
_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_UNIVERSAL = ("id", WORDS, "lemma", TAGS, "xpos", "feats", "head", "deprel", "deps", "misc")
_SENTENCE_END = re.compile(rb"\n[ \r]*\n")

Lines = list[tuple[int, list[str]]]  # each with its number and its fields


@dataclass(frozen=True)
class ConllPiece:
    origin: Origin
    data: bytes
    first_line: int
    names: Sequence[str]

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        sentences = _sentences(self.data, self.first_line, len(self.names))
        yield self._chunk(itertools.islice(sentences, CHUNK_ROWS)).select(columns)
        while part := list(itertools.islice(sentences, CHUNK_ROWS)):
            yield self._chunk(part).select(columns)

    def _chunk(self, sentences: Iterable[Lines]) -> Chunk:
        kept, rejected = [], []
        for lines in sentences:
            if fault := next(self._faults(lines), None):
                content = "\n".join("\t".join(fields) for _, fields in lines)
                rejected.append(BadRow(self.origin.place(fault[0]), fault[1], content))
            else:
                kept.append(lines)
        columns = {
            name: pa.array([[fields[index] for _, fields in lines] for lines in kept], pa.list_(pa.string()))
            for index, name in enumerate(self.names)
        }
        return Chunk(
            pa.table(columns), self.origin, pa.array([lines[0][0] for lines in kept], pa.int64()), rejected
        )

    def _faults(self, lines: Lines) -> Iterator[tuple[int, str]]:
        for number, fields in lines:
            if len(fields) != len(self.names):
                yield (
                    number,
                    f"expected {len(self.names)} fields, a word and its tags, and found {len(fields)}",
                )
            elif self._has_broken_bytes and "\ufffd" in "".join(fields):
                yield number, "it holds bytes that the file's encoding does not allow"

    @cached_property
    def _has_broken_bytes(self) -> bool:
        return not is_utf8(self.data)


def recognises(file: DataFile) -> bool:
    """Only for a target of tags: to any other run, such a file is a table with empty lines."""
    suffixes = {suffix.lower() for suffix in file.path.suffixes}
    if file.options.target_kind != "tags" or ".csv" in suffixes:
        return False
    return bool(suffixes & _SUFFIXES or _SENTENCE_END.search(file.head.strip()))


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    names, target = _names(file)
    origin, line, rest = file.origin("line", target=target), 1, b""
    for block in file.blocks():
        data = rest + block
        end = max((match.end() for match in _SENTENCE_END.finditer(data)), default=0)
        if end:
            yield ConllPiece(origin, data[:end], line, names)
        line, rest = line + data.count(b"\n", 0, end), data[end:]
        if len(rest) > MOST_FIELD_BYTES:
            raise UserError(
                f"{origin.place(line)}: the sentence does not end.\nPut an empty line after each."
            )
    if rest.strip():
        yield ConllPiece(origin, rest, line, names)


def _names(file: DataFile) -> tuple[Sequence[str], str | None]:
    """The fields' names and that of the tags. The words and the tags take the names that the run asks for."""
    options = file.options
    if options.columns:
        return options.columns, options.columns[-1]
    widths = Counter(
        len(_fields(line)) for line in file.head.decode(errors="replace").split("\n") if _is_word(line)
    )
    width = max(widths, key=widths.__getitem__, default=1)
    sentences = list(_sentences(file.head, 1, width))
    # By most lines, so that one damaged number does not turn the numbers into the words.
    is_numbered = width > 1 and _mostly([lines[0][1][0] == "1" for lines in sentences])
    is_numbered &= _mostly([fields[0].isdecimal() for lines in sentences for _, fields in lines])
    names = [f"column_{position}" for position in range(1, width + 1)]
    names[-1], names[is_numbered] = TAGS, WORDS
    if is_numbered and width == len(_UNIVERSAL):
        names = list(_UNIVERSAL)
    target = options.target if options.target and options.target not in names else TAGS
    words = next((name for name in options.wanted if name not in (*names, options.target)), WORDS)
    return [{WORDS: words, TAGS: target}.get(name, name) for name in names], target if TAGS in names else None


def _mostly(truths: Sequence[bool]) -> bool:
    return sum(truths) >= 0.7 * len(truths)


def _fields(line: str) -> list[str]:
    """With tabs between the fields, a word may be a space."""
    return line.rstrip("\r").split("\t") if "\t" in line else re.findall(r"[^ \r]+", line)


def _is_word(line: str) -> bool:
    return bool(line.strip()) and not line.startswith("#")


def _sentences(data: bytes, first_line: int, width: int) -> Iterator[Lines]:
    lines: Lines = []
    for number, line in enumerate([*data.decode(errors="replace").split("\n"), ""], first_line):
        fields = _fields(line)
        if not line.strip():
            if lines:
                yield lines
            lines = []
        elif (
            not lines
            and line.startswith("#")
            and (len(fields) != width or line.startswith("## ") or " = " in line)
        ):
            continue  # a comment before a sentence
        # CoNLL-U has lines such as 1-2 and 1.1, which are no words of their own.
        elif fields[0] != "-DOCSTART-" and not (
            width == len(_UNIVERSAL) and re.fullmatch(r"\d+[-.]\d+", fields[0])
        ):
            lines.append((number, fields))
