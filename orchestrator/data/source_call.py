"""One call of a user's source: its rows, the files that it reads, and whether it draws at random."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from orchestrator.data import user_source
from orchestrator.data.arrays import is_tensor, tensor_values
from orchestrator.data.columns.base import as_text, text_bytes
from orchestrator.data.fingerprint import digest_of
from orchestrator.data.hashing import row_hashes
from orchestrator.data.layout import Parts
from orchestrator.data.store import Ragged
from orchestrator.data.watch import Seen, watching

_ROWS_READ_AGAIN = 1000


class SourceCall:
    """Calls `function`, with `path` where that is set. `splits` holds what it returned."""

    def __init__(self, function: str, path: str | None) -> None:
        self.function, self.seen = function, Seen()
        self._hashes: dict[str, np.ndarray] = {}
        with watching(function, self.seen):
            self.splits = user_source.call_source(function, path)
            self.is_read_as_needed = all(map(user_source.is_read_as_needed, self.splits.values()))

    def parts(self) -> Parts:
        for split in self.splits:
            yield split, user_source.pieces(self._tables(split), self.function)

    def remarks(self) -> list[str]:
        return [
            f"The {split} rows of {self.function} are those of its full batches, and any others go unused. "
            "Without drop_remainder all are."
            for split, rows in self.splits.items()
            if user_source.drops_remainder(rows, self.function)
        ]

    def digest(self) -> str:
        """A hash of each split's rows, whatever their order. It reads the splits that `parts` has not."""
        for split in self.splits.keys() - self._hashes.keys():
            for _ in self._tables(split):
                pass
        return digest_of({split: [len(rows), int(rows.sum())] for split, rows in self._hashes.items()})

    def is_random(self) -> bool:
        """Whether the next pass over a stream starts with rows that the first did not have at all."""
        self.digest()
        for split, rows in self.splits.items():
            if user_source.is_stream(rows) and len(self._hashes[split]):
                again = np.zeros(0, np.uint64)
                for table in user_source.tables(rows, self.function):
                    again = np.concatenate([again, hashes_of(table)])
                    if len(again) >= _ROWS_READ_AGAIN:
                        break
                new = int((~np.isin(again, self._hashes[split])).sum())
                if new and new > user_source.rows_left_out(rows, self.function):
                    return True
        return False

    def _tables(self, split: str) -> Iterator[pa.Table]:
        tables, hashes = user_source.tables(self.splits[split], self.function), [np.zeros(0, np.uint64)]
        while True:
            with watching(self.function, self.seen):  # not across the yield, where our own files are opened
                table = next(tables, None)
            if table is None:
                break
            hashes.append(hashes_of(table))
            yield table
        self._hashes[split] = np.concatenate(hashes)


def hashes_of(table: pa.Table) -> np.ndarray:
    """One for each row, of its values and the columns' names."""
    names = np.uint64(int(digest_of(table.column_names)[:16], 16))
    batches = (batch for batch in table.to_batches(8192) if len(batch))
    hashes = [row_hashes(map(_values, batch.columns)) ^ names for batch in batches]
    return np.concatenate([np.zeros(0, np.uint64), *hashes])


def _values(cells: pa.Array) -> np.ndarray | Ragged:
    if is_tensor(cells):
        return tensor_values(cells)
    if (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)) and not cells.null_count:
        return cells.to_numpy()
    if pa.types.is_binary(cells.type):
        return text_bytes(cells.cast(pa.large_binary()))
    return text_bytes(as_text(cells))
