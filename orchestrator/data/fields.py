"""The shape of prepared data: what a batch holds, and how rows are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

PAD, UNKNOWN, START, END = 0, 1, 2, 3
TARGET = "target"
SPLITS = ("train", "validation", "test")

Batch = dict[str, np.ndarray]
Kind = Literal["numbers", "categories", "image", "tokens", "array", "class", "number"]


@dataclass(frozen=True)
class Field:
    """One named array of a batch.

    | kind       | one row                                       | `sizes`                   |
    |------------|-----------------------------------------------|---------------------------|
    | numbers    | float32 [n]: numbers, dates, vectors, scaled  |                           |
    | categories | int32 [n]; 0 is missing or unseen             | ids per column, with 0    |
    | image      | uint8 [height, width, channels]               |                           |
    | tokens     | int32 [None], padded with PAD; no START or END| the vocabulary's size     |
    | array      | a user's own array, unchanged                 |                           |
    | class      | int32 [], the target's index                  | the number of classes     |
    | number     | float32 [] or [n], the standardised target    |                           |
    """

    kind: Kind
    shape: tuple[int | None, ...]
    dtype: str
    sizes: tuple[int, ...] = ()

    @property
    def ragged(self) -> bool:
        return self.shape == (None,)


class Rows(Protocol):
    """One split: a length and an index. Reading is thread-safe and has no state."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        """Gather rows into new arrays. A ragged field is padded to its entry in `widths`, which no row
        exceeds, or else to its longest row and to at least 1."""

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        """The lengths of a ragged field at these rows."""
