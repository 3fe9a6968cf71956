"""Rows that are used but deserve a word, such as text that was cut: counted, and said once."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from orchestrator.data.columns.base import shown
from orchestrator.data.pieces import Chunk
from orchestrator.terminal import count


@dataclass
class Oddities:
    """Both dicts go by the words that follow the count, so that they can be stored as JSON."""

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def note(self, chunk: Chunk, column: str, odd: Mapping[str, np.ndarray]) -> None:
        for remark, rows in odd.items():
            if rows.any():
                sentence, row = f"{column} {remark}", int(rows.argmax())
                self.counts[sentence] = int(rows.sum())
                self.first[sentence] = f"{chunk.place(row)}: {shown(chunk.column(column)[row])}"

    def __add__(self, other: "Oddities") -> "Oddities":
        return Oddities(dict(Counter(self.counts) + Counter(other.counts)), other.first | self.first)

    def sentences(self) -> list[str]:
        return [
            f"In {count(rows, 'row')}, {words}. The first is {self.first[words]}"
            for words, rows in self.counts.items()
        ]
