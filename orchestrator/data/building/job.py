"""What the passes of one build share."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from orchestrator.config.data import DataSettings
from orchestrator.data.pieces import BadRow, Chunk, Counted
from orchestrator.data.progress import Progress
from orchestrator.data.store import offsets_of
from orchestrator.data.workers import Workers
from orchestrator.errors import UserError

Result = TypeVar("Result")


@dataclass
class Job:
    """`roles` has one entry for each row of the pieces: its split, or why it is in none."""

    settings: DataSettings
    folder: Path
    workers: Workers
    pieces: list[Counted] = field(default_factory=list)
    roles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    drew_validation: bool = False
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

    def per_piece(self, values: np.ndarray) -> list[np.ndarray]:
        """Views of an array that has one entry for each row."""
        return np.split(values, offsets_of(np.array([piece.rows for piece in self.pieces]))[1:-1])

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
        self.first_bad_row = self.first_bad_row or f"{rows[0].place}: {rows[0].reason}."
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
