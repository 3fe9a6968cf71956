"""Keep a `CSVLogger`'s file right across a resume: each epoch once, one header, and nobody's rows erased."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import wrapt

from orchestrator.store.tracking.journal import Journal, read_entries


class CsvLog:
    """Other runs may append to the same file, so rows that are there already are skipped and never removed.

    Args:
        notes: A journal of where each epoch's row was about to be written.
    """

    def __init__(self, logger: keras.callbacks.CSVLogger, notes: Path) -> None:
        self._logger = logger
        self._file = Path(logger.filename).absolute()
        self._notes_path = notes

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Enter this once the logger has opened its file."""
        logger = self._logger
        opened = logger.csv_file
        self._notes_path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Journal(self._notes_path)) as self._notes:
            entries, _ = read_entries(self._notes_path, 0)
            self._offsets = {entry["epoch"]: entry["offset"] for entry in entries if "epoch" in entry}
            logger.csv_file = _WrittenThrough(opened, self._write)
            try:
                yield
            finally:
                logger.csv_file = opened

    def content(self) -> bytes:
        return self._file.read_bytes()

    def restore(self, content: bytes) -> None:
        """Add what the file has lost of `content`, as when it was opened anew or is on another machine."""
        present = self.content()
        if content.startswith(present):
            with self._file.open("ab") as file:
                file.write(content[len(present) :])
            self._logger.csv_file.seek(0, os.SEEK_END)

    def _write(self, file: Any, line: str) -> None:
        epoch = line.partition(self._logger.sep)[0].strip()
        size = 0
        if self._file.exists():
            size = self._file.stat().st_size
        if epoch == "epoch" and size:
            return
        if epoch.isdigit():
            if self._has_row(epoch):
                return
            self._notes.append(epoch=epoch, offset=size)
        file.write(line)
        file.flush()

    def _has_row(self, epoch: str) -> bool:
        if epoch not in self._offsets:
            return False
        with self._file.open("rb") as file:
            file.seek(self._offsets[epoch])
            return file.readline().startswith(f"{epoch}{self._logger.sep}".encode())


class _WrittenThrough(wrapt.ObjectProxy):
    """A file whose lines go to `write(file, line)`."""

    def __init__(self, file: Any, write: Any) -> None:
        super().__init__(file)
        self._self_write = write

    def write(self, line: str) -> int:
        self._self_write(self.__wrapped__, line)
        return len(line)
