"""64-bit hashes of whole columns. They choose the splits, so they must not change between releases."""

import functools
from collections.abc import Iterable

import numpy as np

from orchestrator.data.store import Ragged

_BASE = 0x9E3779B97F4A7C15
_BLOCK = 1 << 18


def mixed(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """SplitMix64's finaliser: distinct values give distinct, evenly spread results."""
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
    """One hash for each row of arrays that stand side by side."""
    hashes = np.zeros(1, np.uint64)
    for array in arrays:
        hashes = mixed(hashes + (_ragged_sums(array) if isinstance(array, Ragged) else _fixed_sums(array)))
    return hashes


def _fixed_sums(array: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(array).reshape(len(array), array[:1].size).view(f"u{array.itemsize}")
    return np.einsum("ij,j->i", words, mixed(np.arange(words.shape[1])) | np.uint64(1), dtype=np.uint64)


def _ragged_sums(rows: Ragged) -> np.ndarray:
    """Each row as a polynomial. Powers run on across the rows, and each sum is divided back to its start."""
    starts, lengths = rows.offsets[:-1], np.diff(rows.offsets)
    count = len(rows.values)
    powers, inverse_powers = _powers(count.bit_length())
    terms = np.zeros(count + 1, np.uint64)
    np.multiply(rows.values, powers[:count], out=terms[:count], dtype=np.uint64, casting="unsafe")
    sums = np.add.reduceat(terms, starts) * inverse_powers[starts]
    return np.where(lengths > 0, sums, 0) + mixed(lengths)


@functools.lru_cache(maxsize=3)
def _powers(bits: int) -> list[np.ndarray]:
    return [np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))]
