"""What the passes of one build share."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from orchestrator.config.data import DataSettings
from orchestrator.data.pieces import BadRow, Chunk, CountedPiece
from orchestrator.data.progress import Progress
from orchestrator.data.store import offsets_of
from orchestrator.data.watch import Seen
from orchestrator.data.workers import Workers
from orchestrator.errors import UserError

Result = TypeVar("Result")


@dataclass
class Job:
    """`roles` has one entry for each row of the pieces: its split, or why it is in none."""

    settings: DataSettings
    folder: Path
    workers: Workers
    pieces: list[CountedPiece] = field(default_factory=list)
    roles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    drew_validation: bool = False
    seen_by_step: Seen = field(default_factory=Seen)
    rows_read: int = 0
    set_aside: int = 0
    first_bad_row: str = ""
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def bad_rows_file(self) -> Path:
        return self.work / "set-aside"

    def pieces_with_roles(self) -> list[tuple[CountedPiece, np.ndarray]]:
        starts = offsets_of(np.array([piece.rows for piece in self.pieces]))[1:-1]
        return list(zip(self.pieces, np.split(self.roles, starts), strict=True))

    def set_pieces(self, pieces: Sequence[CountedPiece], roles: Sequence[int]) -> None:
        """All rows of a piece start with its role. Empty pieces are left out."""
        self.pieces = [piece for piece in pieces if piece.rows]
        self.roles = np.repeat(np.array(roles, np.uint8), [piece.rows for piece in pieces])

    def run(
        self, title: str, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]
    ) -> Iterator[Result]:
        """Each call starts with its piece."""
        with Progress(title, sum(call[0].rows for call in calls)) as progress:
            for call, result in zip(calls, self.workers.map(function, calls, len(calls)), strict=True):
                progress.advance(call[0].rows)
                yield result

    def reject(self, rows: Sequence[BadRow]) -> None:
        if not rows:
            return
        self.first_bad_row = self.first_bad_row or str(rows[0])
        if self.settings.on_bad_row == "stop":
            raise UserError(
                f"{self.first_bad_row}\n"
                "Fix it, or pass data.on_bad_row=skip to set such rows aside in a file."
            )
        with self.bad_rows_file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in rows)
        self.set_aside += len(rows)


def with_rows(chunks: Iterable[Chunk], values: np.ndarray) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk with its stretch of `values`. Reading stops where they end."""
    start = 0
    for chunk in chunks:
        yield chunk, values[start : start + len(chunk)]
        start += len(chunk)
        if start >= len(values):
            return
