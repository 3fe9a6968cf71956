"""The shape of prepared data: what a batch holds, and how rows are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

PAD = 0
UNKNOWN = 1
START = 2
END = 3
TARGET = "target"
WEIGHT = "sample_weight"
SPLITS = ("train", "validation", "test")

Batch = dict[str, np.ndarray]
Kind = Literal[
    "numbers",
    "categories",
    "image",
    "tokens",
    "array",
    "class",
    "number",
    "several",
    "labels",
    "tags",
    "mask",
    "weight",
]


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
    | several    | float32 [n]: class or number; NaN is missing  | classes; 0 for a number   |
    | labels     | uint8 [n], 1 for each label of the row        | the number of labels      |
    | tags       | int32 [None]: tag + 1 at a word's start, or 0 | the number of tags        |
    | mask       | uint8 [height, width], each pixel's class     | the number of classes     |
    | weight     | float32 [], the row's sample weight           |                           |
    """

    kind: Kind
    shape: tuple[int | None, ...]
    dtype: str
    sizes: tuple[int, ...] = ()

    @property
    def ragged(self) -> bool:
        return self.shape == (None,)

    @property
    def outputs(self) -> int:
        """The units of a model's last layer, if the field is a target."""
        return sum(size or 1 for size in self.sizes) or math.prod(filter(None, self.shape))


def input_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return the fields that prediction has too: all but the target and the weight."""
    return {name: field for name, field in fields.items() if name != TARGET and field.kind != "weight"}


class Rows(Protocol):
    """One split: a length and an index. Reading is thread-safe and has no state."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        """Gather rows into new arrays. A ragged field is padded to its entry in `widths`, which no row
        exceeds, or else to its longest row and to at least 1."""

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Return the lengths of a ragged field at these rows."""


def row_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))
