"""One call of a user's source, and whether a store still holds what the user's code would give."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataSettings
from orchestrator.config.user_code import forget_modules, user_root
from orchestrator.data.cache.arrays import Ragged, row_hashes
from orchestrator.data.read.sources.fingerprint import digest_of
from orchestrator.data.read.sources.function import (
    call_source,
    drops_remainder,
    function_pieces,
    function_tables,
    is_read_as_needed,
    is_stream,
    rows_left_out,
)
from orchestrator.data.read.sources.layouts.listing import Parts
from orchestrator.data.read.sources.side_files import OwnCode
from orchestrator.data.read.sources.source import Source
from orchestrator.data.read.sources.watch import Seen, watching
from orchestrator.data.read.tables.arrays import as_text, is_tensor, tensor_values, text_bytes
from orchestrator.terminal import listed, note, warn

_ROWS_READ_AGAIN = 1000
_NO_HASHES = np.zeros(0, np.uint64)
_DECLARE = "Name the files that it reads with data.reads=[FILE,FOLDER], or none with data.reads=[]."


class SourceCall:
    """Calls `function`, with the source's path and arguments. `splits` holds what it returned."""

    def __init__(self, function: str, source: Source) -> None:
        self.function = function
        self.seen = Seen()
        self._hashes: dict[str, np.ndarray] = {}
        with watching(function, self.seen):
            self.splits = call_source(function, source.local_path, source.settings.source_arguments)
            self.is_read_as_needed = all(map(is_read_as_needed, self.splits.values()))

    def parts(self) -> Parts:
        for split in self.splits:
            yield split, function_pieces(self._tables(split), self.function)

    def remarks(self) -> list[str]:
        return [
            f"The {split} rows of {self.function} are those of its full batches, and any others go unused. "
            "Without drop_remainder all are."
            for split, rows in self.splits.items()
            if drops_remainder(rows, self.function)
        ]

    def digest(self) -> str:
        """Hash each split's rows, whatever their order. This reads the splits that `parts` has not."""
        for split in self.splits.keys() - self._hashes.keys():
            for _ in self._tables(split):
                pass
        return digest_of({split: [len(rows), int(rows.sum())] for split, rows in self._hashes.items()})

    def is_random(self) -> bool:
        """Return whether the next pass over a stream starts with rows that the first did not have at all."""
        self.digest()
        for split, rows in self.splits.items():
            if not is_stream(rows) or not len(self._hashes[split]):
                continue
            again = _NO_HASHES
            for table in function_tables(rows, self.function):
                again = np.concatenate([again, hashes_of(table)])
                if len(again) >= _ROWS_READ_AGAIN:
                    break
            new = np.count_nonzero(~np.isin(again, self._hashes[split]))
            if new and new > rows_left_out(rows, self.function):
                return True
        return False

    def _tables(self, split: str) -> Iterator[pa.Table]:
        tables = function_tables(self.splits[split], self.function)
        hashes = [_NO_HASHES]
        while True:
            with watching(self.function, self.seen):  # not across the yield, where our own files are opened
                table = next(tables, None)
            if table is None:
                break
            hashes.append(hashes_of(table))
            yield table
        self._hashes[split] = np.concatenate(hashes)


def hashes_of(table: pa.Table) -> np.ndarray:
    """Return a hash for each row, of its values and the columns' names."""
    names = np.uint64(int(digest_of(table.column_names)[:16], 16))
    batches = filter(len, table.to_batches(8192))
    hashes = [row_hashes(map(_values, batch.columns)) ^ names for batch in batches]
    return np.concatenate([_NO_HASHES, *hashes])


def _values(cells: pa.Array) -> np.ndarray | Ragged:
    if is_tensor(cells):
        return tensor_values(cells)
    if (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)) and not cells.null_count:
        return cells.to_numpy()
    if pa.types.is_binary(cells.type):
        return text_bytes(cells.cast(pa.large_binary()))
    return text_bytes(as_text(cells))


def what_is_stale(store: Path, source: Source) -> str | None:
    """Say what changed since the store was built. A source that cannot be watched is called to compare."""
    own = OwnCode.load(store)
    if own is None:
        return None
    if changed := own.changed(store.parent):
        forget_modules(changed)  # they may hold what they read before
        return f"the files that {changed[0]} reads"
    function = source.settings.source_function
    # A copy of the code, as a sweep's trials run, does not find the files that lie beside the original.
    is_original = user_root() == Path.cwd()
    if not (is_original and function and own.files[function].unseen and source.settings.reads is None):
        return None
    rows = SourceCall(function, source).digest()
    if rows == own.rows:
        return None
    if not own.random and rows == SourceCall(function, source).digest():
        return f"the rows that {function} gives"
    warn(
        f"{function} gives other rows at each call, so a change in its data may go unnoticed, and the stored "
        f"rows are used. Seed what it draws. {_DECLARE}"
    )
    return None


def describe_reuse(own: OwnCode, settings: DataSettings) -> None:
    """Say what a store that was used again has been checked against."""
    for function, files in own.files.items():
        checked = "its code"
        if watched := listed([*filter(None, [settings.path]), *(settings.reads or ()), *files.names], 5):
            checked += f" or {watched}"
        reuse = f"Using the stored rows of {function}. It runs again when {checked} changes"
        is_source = function == settings.source_function
        if not files.unseen or settings.reads is not None:
            if is_source or files.names:
                note(f"{reuse}.")
        elif is_source:
            why = f"{function} uses {files.unseen[0]}, whose reading cannot be watched"
            note(f"{why}, so each command calls it to check the stored rows. {_DECLARE}")
        else:
            warn(f"{reuse}, but it uses {files.unseen[0]}, which may read other files unseen. {_DECLARE}")
