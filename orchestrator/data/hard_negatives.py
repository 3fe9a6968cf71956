"""Near misses for each positive pair: second texts that an encoder puts close to its first text."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.cache.arrays import mixed, row_hashes
from orchestrator.data.fields import Batch, Rows
from orchestrator.data.negatives import Positives
from orchestrator.data.progress import ProgressBar
from orchestrator.errors import UserError

Embed = Callable[[int, np.ndarray], np.ndarray]  # a side and some training rows, to unit vectors

# The scores of this many first texts with this many second ones are all that is in memory.
_QUERIES_AT_ONCE = 512
_CANDIDATES_AT_ONCE = 4096


@dataclass(frozen=True)
class WithHardNegatives:
    """The field `second` becomes [rows, length, 1 + negatives]: a row's own text, then the `mined`."""

    rows: Rows
    second: str
    mined: np.ndarray  # [rows, negatives]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        texts = self.rows.take(self._partners(rows).ravel())[self.second]
        if widths:
            texts = np.pad(texts, [(0, 0), (0, widths[self.second] - texts.shape[1])])
        texts = texts.reshape(len(rows), -1, texts.shape[1]).transpose(0, 2, 1)
        return self.rows.take(rows, widths) | {self.second: np.ascontiguousarray(texts)}

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        if field != self.second:
            return self.rows.lengths(field, rows)
        return self.rows.lengths(field, self._partners(rows).ravel()).reshape(len(rows), -1).max(axis=1)

    def _partners(self, rows: np.ndarray) -> np.ndarray:
        return np.column_stack([rows, self.mined[rows]])


def mine(splits: Mapping[str, Rows], sides: Sequence[str], embed: Embed, count: int) -> np.ndarray:
    """Return for each training row the `count` training rows whose second texts are nearest to its first.

    They are distinct texts. None is the first text itself, or is paired with it in any split.

    Raises:
        UserError: A first text has too few such texts.
    """
    positives = Positives(splits, sides)
    train = splits["train"]
    first_hashes, second_hashes = positives.hashes["train"]
    _, queries, query_of_row = np.unique(first_hashes, return_index=True, return_inverse=True)
    candidates = np.sort(np.unique(second_hashes, return_index=True)[1])
    # In order of length, so that the encoder's batches have little padding.
    candidates = candidates[np.argsort(train.lengths(sides[1], candidates), kind="stable")]
    by_length = np.argsort(train.lengths(sides[0], queries), kind="stable")
    mined = np.empty((len(queries), count), np.int64)
    with (
        tempfile.TemporaryFile() as file,
        ProgressBar("Mining hard negatives", len(queries) + len(candidates), "texts") as progress,
    ):
        for start in range(0, len(candidates), _QUERIES_AT_ONCE):
            vectors = embed(1, candidates[start : start + _QUERIES_AT_ONCE])
            file.write(vectors.astype(np.float32).tobytes())
            progress.advance(len(vectors))
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            places = by_length[start : start + _QUERIES_AT_ONCE]
            rows = queries[places]
            as_second = mixed(row_hashes([train.take(rows)[sides[0]]]), 1)
            nearest = _Nearest(embed(0, rows), count)
            file.seek(0)
            for offset in range(0, len(candidates), _CANDIDATES_AT_ONCE):
                block = candidates[offset : offset + _CANDIDATES_AT_ONCE]
                is_barred = positives.include("train", rows[:, None], block)
                is_barred |= as_second[:, None] == second_hashes[block]
                vectors = np.frombuffer(file.read(4 * len(block) * nearest.width), np.float32)
                nearest.add(block, vectors.reshape(len(block), -1), is_barred)
            mined[places] = nearest.rows()
            progress.advance(len(rows))
    return mined[query_of_row]


class _Nearest:
    """The best candidates so far for each of some queries."""

    def __init__(self, queries: np.ndarray, count: int) -> None:
        self.width = queries.shape[1]
        self._queries = queries
        self._count = count
        self._scores = np.full((len(queries), count), -np.inf, np.float32)
        self._rows = np.zeros((len(queries), count), np.int64)

    def add(self, rows: np.ndarray, vectors: np.ndarray, is_barred: np.ndarray) -> None:
        scores = np.hstack([self._scores, np.where(is_barred, -np.inf, self._queries @ vectors.T)])
        rows = np.hstack([self._rows, np.broadcast_to(rows, is_barred.shape)])
        best = np.argpartition(-scores, self._count - 1, axis=1)[:, : self._count]
        self._scores = np.take_along_axis(scores, best, axis=1)
        self._rows = np.take_along_axis(rows, best, axis=1)

    def rows(self) -> np.ndarray:
        fewest = np.isfinite(self._scores).sum(axis=1).min()
        if fewest < self._count:
            raise UserError(
                f"data.hard_negatives={self._count} is too many: for one first text, the training rows have "
                f"only {fewest} second texts that do not belong to it.\nLower it, or give more rows."
            )
        return np.take_along_axis(self._rows, np.lexsort((self._rows, -self._scores)), axis=1)
