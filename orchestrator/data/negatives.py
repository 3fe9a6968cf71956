"""Negative pairs for data of positives alone. They are computed from a row's index, and never stored."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.data.cache.arrays import mixed, row_hashes
from orchestrator.data.fields import TARGET, Batch, Rows
from orchestrator.errors import UserError
from orchestrator.terminal import note

_HASHED_AT_ONCE = 1 << 15
_RANDOM_TRIES = 16


def with_negatives(splits: Mapping[str, Rows], negatives: int) -> dict[str, Rows]:
    """Give each pair the target 1, and add its first text with other second texts of its split as 0.

    Pairs are compared by their text, and one that is a positive in any split is never a negative.
    """
    if not negatives:
        return dict(splits)
    names = list(next(iter(splits.values())).take(np.arange(1)))
    if TARGET in names and len(names) == 3:
        note("The pairs have labels of their own, so data.negatives adds none.")
        return dict(splits)
    if len(names) != 2 or TARGET in names:
        raise UserError(
            "data.negatives needs two inputs and no target.\nSet data.inputs=[a,b], or data.negatives=0."
        )
    positives = Positives(splits, names)
    return {
        split: _WithNegatives(split, rows, names[1], negatives, positives) for split, rows in splits.items()
    }


class Positives:
    """The pairs of all splits, known by the hashes of their texts. `hashes` has [2, rows] for each split."""

    def __init__(self, splits: Mapping[str, Rows], sides: Sequence[str]) -> None:
        self.hashes = {split: _side_hashes(rows, sides) for split, rows in splits.items()}
        self._known = np.concatenate([first + second for first, second in self.hashes.values()])
        self._known.sort()

    def include(self, split: str, owners: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """Return whether the owners' first texts are paired anywhere with the partners' second texts."""
        first, second = self.hashes[split]
        pairs = first[owners] + second[partners]
        return self._known.take(np.searchsorted(self._known, pairs), mode="clip") == pairs


class _WithNegatives:
    def __init__(self, split: str, rows: Rows, second: str, negatives: int, positives: Positives) -> None:
        self._split = split
        self._rows = rows
        self._second = second
        self._group = negatives + 1
        self._is_positive = functools.partial(positives.include, split)

    def __len__(self) -> int:
        return len(self._rows) * self._group

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        # Each side is gathered at its own width: the sides that are dropped may be longer than `widths`.
        batch = self._rows.take(rows // self._group)
        batch[self._second] = self._rows.take(self._partners(rows))[self._second]
        for name, width in (widths or {}).items():
            batch[name] = np.pad(batch[name], [(0, 0), (0, width - batch[name].shape[1])])
        return batch | {TARGET: (rows % self._group == 0).astype(np.int32)}

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        stored = self._partners(rows) if field == self._second else rows // self._group
        return self._rows.lengths(field, stored)

    def _partners(self, rows: np.ndarray) -> np.ndarray:
        """Return the stored row that gives each of these its second text."""
        owners = rows // self._group
        partners = owners.astype(np.int64)
        open_places = np.flatnonzero(rows % self._group)
        for attempt in range(_RANDOM_TRIES):
            partners[open_places] = mixed(rows[open_places], attempt) % np.uint64(len(self._rows))
            open_places = open_places[self._is_positive(owners[open_places], partners[open_places])]
            if not len(open_places):
                break
        for place in open_places:
            free = np.flatnonzero(~self._is_positive(owners[[place]], np.arange(len(self._rows))))
            if not len(free):
                raise UserError(
                    f"No negative can be drawn in the {self._split} split: "
                    "one of its first texts is paired with every second text there.\n"
                    "Give it more rows, or set data.negatives=0."
                )
            partners[place] = free[rows[place] % len(free)]
        return partners


def _side_hashes(rows: Rows, names: Sequence[str]) -> np.ndarray:
    """Hash both texts of each row, without padding. The sides hash differently, so their sum names a pair."""
    hashes = np.empty((2, len(rows)), np.uint64)
    for start in range(0, len(rows), _HASHED_AT_ONCE):
        index = np.arange(start, min(start + _HASHED_AT_ONCE, len(rows)))
        batch = rows.take(index)
        for side, name in enumerate(names):
            hashes[side, index] = mixed(row_hashes([batch[name]]), side)
    return hashes
