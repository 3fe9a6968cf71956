"""A column of chat messages as pairs: each of the user's messages, with the assistant's reply to it."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from orchestrator.data.read.tables.arrays import scalar_text
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import Chunk, Findings, Origin, Piece, ReadOptions

_USER = ("question", "user", "human", "prompt")
_ASSISTANT = ("answer", "assistant", "gpt", "bot", "model", "response")


@dataclass(frozen=True)
class _Pairs:
    """The piece of the conversations in `column`, under the two `names` that were asked for."""

    origin: Origin
    piece: Piece
    column: str
    names: tuple[str, str]
    needs_reply: bool

    def chunks(self) -> Iterator[Chunk]:
        for chunk in self.piece.chunks():
            if self.column not in chunk.table.column_names:
                chunk = chunk.select([self.column])
            chunk.require_utf8()
            yield self._paired(chunk)

    def _paired(self, chunk: Chunk) -> Chunk:
        rows = []
        pairs = []
        rejected = list(chunk.rejected)
        for row, cell in enumerate(chunk.column(self.column).to_pylist()):
            found = [pair for pair in _pairs(cell) if pair[1] is not None or not self.needs_reply]
            if not found:
                rejected.append(chunk.bad_row(row, f"{self.column} has no message of the user with a reply"))
            rows += [row] * len(found)
            pairs += found
        taken = pa.array(rows, pa.int64())
        table = chunk.table.take(taken).drop_columns(self.column)
        for side, name in enumerate(self.names):
            table = table.append_column(name, pa.array([pair[side] for pair in pairs], pa.string()))
        return Chunk(table, self.origin, chunk.positions.take(taken), rejected)


def as_pairs(pieces: Iterator[Piece], options: ReadOptions, findings: Findings) -> Iterator[Piece]:
    """Yield the pieces as they are, unless they hold conversations and lack the question that is wanted."""
    question = next((name for name in options.wanted if folded(name) in _USER), "")
    column = None
    if question and (first := next(pieces, None)):
        column = _column_of_messages(next(first.chunks()), question)
        pieces = itertools.chain([first], pieces)
    if not column:
        yield from pieces
        return
    asked_for = (*options.wanted, options.target or "")
    answer = next((name for name in asked_for if folded(name) in _ASSISTANT), None)
    findings.remarks.append(
        f"Each user's message in {column} is paired with its reply. System and earlier messages are not used."
    )
    for piece in pieces:
        yield _Pairs(piece.origin, piece, column, (question, answer or "answer"), answer in options.wanted)


def _column_of_messages(chunk: Chunk, question: str) -> str | None:
    if any(folded(name) in (folded(question), "answer") for name in chunk.table.column_names):
        return None
    for name in chunk.table.column_names:
        if any(_pairs(scalar_text(cell)) for cell in chunk.column(name)[:8]):
            return name
    return None


def _messages(cell: Any) -> Iterator[tuple[str, str]]:
    """Yield each role with its text, from OpenAI's form or ShareGPT's. A cell may hold them as JSON text."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list):
        return
    for message in cell:
        if isinstance(message, dict):
            content = message.get("content") or message.get("value") or ""
            if isinstance(content, list):
                content = " ".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
            yield folded(str(message.get("role") or message.get("from"))), str(content)


def _pairs(cell: Any) -> list[tuple[str, str | None]]:
    """Pair each turn of the user with the reply. Messages of one side that follow each other are one turn."""
    # Calls of tools have no text.
    spoken = [
        (role in _USER, text) for role, text in _messages(cell) if text.strip() and role in _USER + _ASSISTANT
    ]
    turns = [
        (is_user, " ".join(text for _, text in turn))
        for is_user, turn in itertools.groupby(spoken, lambda said: said[0])
    ]
    replies = [text for _, text in turns[1:]]
    return [(text, reply) for (is_user, text), reply in itertools.zip_longest(turns, replies) if is_user]
