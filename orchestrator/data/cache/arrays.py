"""Prepared rows: one flat array per field, in memory or memory-mapped, and 64-bit hashes of rows.

The hashes choose the splits, so they must not change between releases.
"""

import functools
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.data.fields import Batch

_BASE = 0x9E3779B97F4A7C15
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Ragged:
    """Rows of ids of any length: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, keep: np.ndarray) -> "Ragged":
        lengths = np.diff(self.offsets)
        return Ragged(self.values[keep.repeat(lengths)], offsets_of(lengths[keep]))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.offsets.take(rows + 1) - self.offsets.take(rows)

    def padded(self, rows: np.ndarray, width: int | None) -> np.ndarray:
        starts = self.offsets.take(rows)
        lengths = self.offsets.take(rows + 1) - starts
        if width is None:
            width = int(lengths.max(initial=1))
        if not len(self.values):
            return np.zeros((*rows.shape, width), np.int32)
        # Reading past a row's end and blanking the surplus is one gather, where exact slices would be many.
        places = np.arange(width)
        ids = self.values.take(starts[..., None] + places, mode="clip")
        return np.multiply(ids, places < lengths[..., None], dtype=np.int32)

    def cut(self, longest: int) -> "Ragged":
        lengths = np.diff(self.offsets)
        if lengths.max(initial=0) <= longest:
            return self
        kept = np.minimum(lengths, longest)
        runs = np.stack([kept, lengths - kept], axis=1).ravel()
        return Ragged(self.values[np.tile([True, False], len(kept)).repeat(runs)], offsets_of(kept))


Arrays = dict[str, np.ndarray | Ragged]


def id_type(size: int) -> str:
    """Return the type in which the ids of a vocabulary of this size are stored."""
    if size <= 2**16:
        return "uint16"
    return "int32"


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(eq=False)
class ArrayRows:
    """The `Rows` of some arrays: all of them, or those at `index`."""

    arrays: Arrays
    index: np.ndarray | None = None

    def __len__(self) -> int:
        if self.index is None:
            return len(next(iter(self.arrays.values())))
        return len(self.index)

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        rows = self._stored(rows)
        batch = {}
        for name, array in self.arrays.items():
            if isinstance(array, Ragged):
                batch[name] = array.padded(rows, (widths or {}).get(name))
            else:
                batch[name] = array.take(rows, axis=0)
        return batch

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        array = self.arrays[field]
        assert isinstance(array, Ragged), f"{field} has a fixed shape"
        return array.lengths(self._stored(rows))

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        if self.index is None:
            return rows
        return self.index.take(rows)


class MappedFile(mmap.mmap):
    """A memory map that knows its file, so that another process can map that too."""

    path: Path


def map_array(
    path: Path, dtype: str, row_shape: tuple[int, ...] = (), *, scattered: bool = False
) -> np.ndarray:
    """Map a file read-only. `scattered` turns read-ahead off, for a store that memory cannot hold."""
    if not path.stat().st_size:
        return np.empty((0, *row_shape), dtype)
    with path.open("rb") as file:
        mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.path = path.absolute()
    if scattered and hasattr(mmap, "MADV_RANDOM"):
        mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, dtype).reshape(-1, *row_shape)


def mixed(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Apply SplitMix64's finaliser: distinct values give distinct, evenly spread results."""
    values = values.astype(np.uint64)
    values += np.uint64((seed + 1) * _BASE % 2**64)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            block ^= block >> np.uint64(shift)
            block *= np.uint64(factor)
        block ^= block >> np.uint64(31)
    return values


def row_hashes(arrays: Iterable[np.ndarray | Ragged]) -> np.ndarray:
    """Return one hash for each row of arrays that stand side by side."""
    hashes = np.zeros(1, np.uint64)
    for array in arrays:
        sums = _ragged_sums(array) if isinstance(array, Ragged) else _fixed_sums(array)
        hashes = mixed(hashes + sums)
    return hashes


def _fixed_sums(array: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(array).reshape(len(array), array[:1].size).view(f"u{array.itemsize}")
    return np.einsum("ij,j->i", words, mixed(np.arange(words.shape[1])) | np.uint64(1), dtype=np.uint64)


def _ragged_sums(rows: Ragged) -> np.ndarray:
    """Sum each row as a polynomial. Powers run on across rows, and each sum is divided back to its start."""
    starts = rows.offsets[:-1]
    lengths = np.diff(rows.offsets)
    count = len(rows.values)
    powers, inverse_powers = _powers(count.bit_length())
    terms = np.zeros(count + 1, np.uint64)
    np.multiply(rows.values, powers[:count], out=terms[:count], dtype=np.uint64, casting="unsafe")
    sums = np.add.reduceat(terms, starts) * inverse_powers[starts]
    return np.where(lengths > 0, sums, 0) + mixed(lengths)


@functools.lru_cache(maxsize=3)
def _powers(bits: int) -> list[np.ndarray]:
    return [np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))]
