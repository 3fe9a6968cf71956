"""The store's arrays while they grow. Each piece is appended while the workers encode the next ones."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.dataset import array_files
from orchestrator.data.fields import Field
from orchestrator.files import sync_folder, write_atomically

RECEIPT = "receipt.json"
ROLES = "roles"
HASHES = "hashes"
# A piece is removed once its copy is safe on the disk, so the disk holds about this much twice.
MOST_UNSAVED_BYTES = 64_000_000
_STATE = "state.json"


class JoinedPieces:
    """The arrays of the first `count` pieces. They go on from what an earlier build has saved in `folder`."""

    def __init__(self, folder: Path, fields: Mapping[str, Field]) -> None:
        self.folder = folder
        self._values = []
        self._offsets = []
        for position, field in enumerate(fields.values()):
            values, offsets = array_files(folder, position)
            self._values.append(values.name)
            if field.ragged:
                self._offsets.append(offsets.name)
        self._copied = [*self._values, ROLES, HASHES, RECEIPT]
        self._unsaved: list[Path] = []
        self._unsaved_bytes = 0
        folder.mkdir(exist_ok=True)
        self.count, sizes = self._saved()
        for name, size in sizes.items():
            with (folder / name).open("ab") as file:
                file.truncate(size)

    def append(self, piece: Path) -> None:
        for name in self._copied:
            with (piece / name).open("rb") as source, (self.folder / name).open("ab") as file:
                shutil.copyfileobj(source, file, 1 << 20)
                self._unsaved_bytes += source.tell()
        for name in self._offsets:
            with (self.folder / name).open("r+b") as file:
                file.seek(-8, os.SEEK_END)
                end = np.frombuffer(file.read(8), np.int64)
                self._unsaved_bytes += file.write((end + np.fromfile(piece / name, np.int64).cumsum()).data)
        self.count += 1
        self._unsaved.append(piece)
        if self._unsaved_bytes >= MOST_UNSAVED_BYTES:
            self._save()

    def receipts(self) -> Iterator[dict[str, Any]]:
        with (self.folder / RECEIPT).open("rb") as file:
            yield from map(json.loads, file)

    def move_to(self, store: Path) -> None:
        (self.folder / _STATE).unlink(missing_ok=True)
        for name in self._values + self._offsets:
            _synced_size(self.folder / name)
            (self.folder / name).replace(store / name)

    def _saved(self) -> tuple[int, dict[str, int]]:
        with suppress(FileNotFoundError, ValueError):
            count, sizes = json.loads((self.folder / _STATE).read_bytes())
            if all((self.folder / name).stat().st_size >= size for name, size in sizes.items()):
                return count, sizes
        # The state goes first, so that it never vouches for files that have grown anew.
        (self.folder / _STATE).unlink(missing_ok=True)
        for name in self._offsets:
            (self.folder / name).write_bytes(bytes(8))
        return 0, dict.fromkeys(self._copied, 0)

    def _save(self) -> None:
        sizes = {name: _synced_size(self.folder / name) for name in self._copied + self._offsets}
        write_atomically(self.folder / _STATE, json.dumps([self.count, sizes]))
        sync_folder(self.folder)
        for piece in self._unsaved:
            shutil.rmtree(piece, ignore_errors=True)
        self._unsaved = []
        self._unsaved_bytes = 0


def _synced_size(path: Path) -> int:
    with path.open("ab") as file:
        os.fsync(file.fileno())
        return file.tell()
