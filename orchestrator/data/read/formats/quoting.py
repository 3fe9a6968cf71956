"""Which quotes in delimited text enclose a field, and which are ordinary characters.

A quote opens a field only at the field's start, and only if it is closed at a field's end. So a stray
quote never swallows the rows after it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from orchestrator.data.read.tables.pieces import MOST_FIELD_BYTES

_INSIDE = rb'[^"]*+(?:""[^"]*+)*+'


class Quoting:
    def __init__(self, delimiter: str, quoted: bool | None) -> None:
        self._delimiter = delimiter.encode()
        self._quoted = quoted
        if delimiter == '"':
            self._quoted = False
        # Tab- and pipe-separated files are often written with no quoting at all: their quotes must vote.
        elif quoted is None and delimiter not in "\t|":
            self._quoted = True
        plain = b"[^%s\n]" % re.escape(self._delimiter)
        edge = b"[%s\n]" % re.escape(self._delimiter)
        enclosed = rb'(?<!%s)"%s"(?=%s)' % (plain, _INSIDE, edge)
        self._field_with_quote = re.compile(rb'(%s)|"%s*+' % (enclosed, plain))
        self._regular = re.compile(rb'(?:[^"]*+(?:%s|(?<=%s)(?<!%s )"))*+[^"]*+' % (enclosed, plain, edge))
        self._padded = re.compile(rb'("%s") *(?=%s)' % (_INSIDE, edge))
        self._unclosed = re.compile(rb'"%s\Z' % _INSIDE)
        self._rest_of_field = re.compile(plain + b"*")

    def records(self, blocks: Iterable[bytes], width: int) -> Iterator[tuple[bytes, bool]]:
        """Yield blocks of whole records, each with whether it is to be parsed as quoted."""
        carried = b""
        for block in blocks:
            block = carried + block
            if self._quoted is None and b'"' in block:
                self._quoted = self._vote(block, width)
            if self._quoted is not False and b'"' in block:
                whole, carried = self._regularise(block, last=False)
                if whole:
                    yield whole, True
            else:
                yield block, False
        if carried:
            yield self._regularise(carried, last=True)[0], True

    def _vote(self, block: bytes, width: int) -> bool | None:
        """Return whether quotes enclose fields. None if they tell nothing, as around plain fields only."""
        votes = 0
        for match in itertools.islice(self._field_with_quote.finditer(block), 10_000):
            enclosed = match[1]
            if enclosed is None:
                votes -= 1
            elif b"\n" in enclosed:
                start = block.rfind(b"\n", 0, match.start()) + 1
                lines = block[start : block.find(b"\n", match.end())].split(b"\n")
                # Lines that are each a whole row are rows, however their quotes happen to pair up.
                are_rows = all(line.count(self._delimiter) == width - 1 for line in lines)
                votes += -1 if are_rows else 1
            elif b'"' in enclosed[1:-1] or self._delimiter in enclosed:
                votes += 1
        if votes == 0:
            return None
        return votes > 0

    def _regularise(self, block: bytes, last: bool) -> tuple[bytes, bytes]:
        """Return the whole records with stray quotes escaped, and the record that the next block ends."""
        parts = []
        position = 0
        while True:
            regular = self._regular.match(block, position)
            assert regular is not None
            stop = regular.end()
            parts.append(block[position:stop])
            if stop == len(block):
                return b"".join(parts), b""
            if not last and len(block) - stop < MOST_FIELD_BYTES and self._unclosed.match(block, stop):
                done = b"".join(parts)
                start = self._last_record_start(done)
                return done[:start], done[start:] + block[stop:]
            after_space = block[stop - 1 : stop] == b" " and self._delimiter != b" "
            padded = self._padded.match(block, stop)
            if padded and self._delimiter not in b"\t|":
                # As in `1, "a, b" , 2`
                if after_space:
                    parts[-1] = parts[-1][:-1]
                parts.append(padded[1])
                position = padded.end()
            else:
                field = self._rest_of_field.match(block, stop)
                assert field is not None
                parts.append(field[0] if after_space else b'"%s"' % field[0].replace(b'"', b'""'))
                position = field.end()

    def _last_record_start(self, regular: bytes) -> int:
        start = regular.rfind(b"\n") + 1
        spans = [match.span() for match in self._field_with_quote.finditer(regular) if b"\n" in match[0]]
        for opening, closing in reversed(spans):
            if opening < start < closing:
                start = regular.rfind(b"\n", 0, opening) + 1
        return start
