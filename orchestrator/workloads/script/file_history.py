"""Which files a script's run has read and written, and what they held, over all its starts.

The record is a journal among the run's files. Each entry has a `path`, relative where it lies in the working
folder, an `event`, and perhaps the file's `content`.
"""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from orchestrator.store.tracking.journal import read_entries

FILE = "script-files.jsonl"
# "saved" is a write from the first call of `fit` on, and "closed" notes what a write has left.
Event = Literal["read", "wrote", "saved", "closed", "appended"]

_PIECE_BYTES = 1 << 20
_MOST_PIECES = 1024  # a larger file counts by as many pieces, evenly spread


@dataclass(frozen=True)
class Content:
    """Tells whether a file has changed. `checksum` is None where the size has to do."""

    size: int
    modified_ns: int
    checksum: int | None

    @classmethod
    def of(cls, file: Path, is_output: bool = False) -> Self:
        """Describe a file. A large output is not read, since it may be written at every epoch."""
        status = file.stat()
        checksum = None
        if not is_output or status.st_size <= _PIECE_BYTES:
            checksum = _checksum(file)
        return cls(status.st_size, status.st_mtime_ns, checksum)

    def is_in(self, file: Path) -> bool:
        """Return whether the file still holds this. A copy of it with another time does."""
        status = file.stat()
        if status.st_size != self.size:
            return False
        if status.st_mtime_ns == self.modified_ns or self.checksum is None:
            return True
        return _checksum(file) == self.checksum


@dataclass
class FileFacts:
    """What a run has done with one file. `content` is None while the run may be writing it."""

    is_read: bool = False
    is_written: bool = False
    is_saved: bool = False
    is_log: bool = False  # the run appends to it, and so may others
    content: Content | None = None

    def add(self, event: Event, content: Content | None) -> None:
        self.is_read |= event == "read"
        self.is_written |= event != "read"
        self.is_saved |= event == "saved"
        self.is_log |= event == "appended"
        self.content = content

    def has_changed(self, file: Path) -> bool:
        """Return whether someone else has changed the file. One that is gone may yet be made again."""
        if self.is_log or self.content is None or not file.is_file():
            return False
        return not self.content.is_in(file)


def read_history(journal: Path) -> dict[str, FileFacts]:
    history: dict[str, FileFacts] = {}
    if not journal.exists():
        return history
    for entry in read_entries(journal, 0)[0]:
        if "path" in entry:
            content = None
            if entry["content"]:
                content = Content(*entry["content"])
            history.setdefault(entry["path"], FileFacts()).add(entry["event"], content)
    return history


def changed_inputs(history: dict[str, FileFacts], folder: Path) -> list[str]:
    """Return the paths that the run has read, and that no longer hold what it last saw."""
    return [path for path, facts in history.items() if facts.is_read and facts.has_changed(folder / path)]


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        for start in range(0, size, max(_PIECE_BYTES, size // _MOST_PIECES)):
            stream.seek(start)
            checksum = zlib.crc32(stream.read(_PIECE_BYTES), checksum)
    return checksum
