"""Longer chunks for tables of very many columns.

A pass pays about a millisecond for each column of each chunk. If chunks were cut by their bytes alone, ten
times the columns would give ten times the chunks, and that cost would grow a hundred times.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from orchestrator.data.build.job import BuildJob
from orchestrator.data.read.tables.pieces import Chunk, CountedPiece, batched

WIDE_COLUMNS = 500
# A joined chunk ends once it has either.
ENOUGH_ROWS = 4096
ENOUGH_BYTES = 256_000_000


@dataclass(frozen=True)
class WidePiece(CountedPiece):
    """Consecutive pieces of one file and one split."""

    parts: Sequence[CountedPiece]

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        short = (chunk for part in self.parts for chunk in part.chunks(columns))
        # In JSON, a column's type may change from one chunk to the next.
        for _, alike in itertools.groupby(short, lambda chunk: chunk.table.schema):
            for run in batched(alike, _share_of_enough, 1):
                table = pa.concat_tables(chunk.table for chunk in run)
                yield Chunk(table, self.origin, pa.concat_arrays(chunk.positions for chunk in run))


def join_wide_pieces(job: BuildJob) -> None:
    """Join the pieces of a wide table. The rows keep their order and their roles."""
    joined: list[CountedPiece] = []
    for (origin, columns, _), alike in itertools.groupby(
        job.pieces_with(job.roles), lambda each: (each[0].origin, each[0].columns, each[1][0])
    ):
        pieces = [piece for piece, _ in alike]
        if len(columns) < WIDE_COLUMNS:
            joined += pieces
            continue
        for run in batched(pieces, lambda piece: piece.rows, ENOUGH_ROWS):
            joined.append(WidePiece(origin, sum(piece.rows for piece in run), columns, run))
    job.pieces = joined


def _share_of_enough(chunk: Chunk) -> float:
    return max(len(chunk) / ENOUGH_ROWS, chunk.table.nbytes / ENOUGH_BYTES)
