"""Keep each record of a file in its place, also one that gets no prediction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.read.tables.pieces import BadRow, Chunk
from orchestrator.errors import UserError


@dataclass(frozen=True)
class Records:
    """A piece of a file.

    Attributes:
        chunk: The file's own columns. Its `rejected` are the records that could not be split into cells.
        kept: Whether each row of the chunk is among `rows`.
        rows: The encoding of the rows that are kept.
    """

    chunk: Chunk
    kept: np.ndarray
    rows: Any


def with_malformed_rows(pieces: Iterable[Records]) -> Iterator[tuple[pa.Table, np.ndarray, Any]]:
    """Yield each piece's table, `kept` and `rows`, with an empty row in the place of each malformed record.

    A reader may report such a record some pieces ahead of its place.
    """
    waiting: list[int] = []
    origin = None
    last = None
    for piece in pieces:
        chunk = piece.chunk
        if chunk.origin != origin:
            origin = chunk.origin
            waiting = [-1] * len(waiting)  # those at the end of a file come before the next file's rows
        waiting += [_position_of(row, chunk) for row in chunk.rejected]
        if not len(chunk):
            continue
        last = piece
        if waiting and pa.types.is_integer(chunk.positions.type):
            positions = chunk.positions.to_numpy()
            gaps: list[Any] = [np.searchsorted(positions, each) for each in waiting if each <= positions[-1]]
            waiting = [each for each in waiting if each > positions[-1]]
        else:
            gaps = [0] * len(waiting)
            waiting = []
        yield _with_gaps(piece, gaps)
    if waiting and last:
        no_rows = np.zeros(len(last.chunk), bool)
        yield _with_gaps(replace(last, chunk=last.chunk.where(no_rows), kept=no_rows[:0]), [0] * len(waiting))


def spread(kept: np.ndarray) -> pa.Array:
    """Return the indices that `take` needs to put one value in each kept row, and null in the others."""
    return pa.array(np.cumsum(kept) - 1, mask=~kept)


def _with_gaps(piece: Records, gaps: list[Any]) -> tuple[pa.Table, np.ndarray, Any]:
    if not gaps:
        return piece.chunk.table, piece.kept, piece.rows
    has_cells = np.insert(np.ones(len(piece.chunk), bool), gaps, False)
    return piece.chunk.table.take(spread(has_cells)), np.insert(piece.kept, gaps, False), piece.rows


def _position_of(row: BadRow, chunk: Chunk) -> int:
    number = row.place.rpartition(" ")[2]
    is_numbered = number.isdecimal() and chunk.origin.place(int(number)) == row.place
    if not is_numbered or (len(chunk) and not pa.types.is_integer(chunk.positions.type)):
        raise UserError(f"{row}\nMend or remove that row.")
    return int(number)
