"""All that a run logs, as JSON lines on the local disk.

The first line gives the format. Each other has `time` in milliseconds and one of `metrics` (with `step`),
`params`, `tags` or `status`. A tag whose value is null is deleted. Readers pass over other entries, such as
those of `recovery.py`.
"""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from orchestrator.errors import refuse_newer_format

FORMAT = 1
Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        content = path.read_bytes() if path.exists() else b""
        self._size = content.rfind(b"\n") + 1  # a crash may have left half a line
        for header in _entries(content[: content.find(b"\n") + 1]):
            refuse_newer_format(path, header.get("format", FORMAT), FORMAT)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(self._size)
        if not self._size:
            self.append(format=FORMAT)

    def append(self, **entry: Any) -> None:
        line = json.dumps({"time": round(time.time() * 1000), **entry}).encode() + b"\n"
        with self._lock:
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                self._file.truncate(self._size)
                raise
            self._size += len(line)

    def end_if_open(self, status: str) -> bool:
        """Give a run that died a status, at the time of its last entry. Returns whether it needed one."""
        entries, _ = read_entries(self._path, 0)
        last = last_status(entries)
        is_open = last is None or last["status"] == "RUNNING"
        if is_open:
            entry = {"status": status}
            if entries:
                entry["time"] = entries[-1]["time"]
            self.append(**entry)
        return is_open

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_entries(path: Path, offset: int) -> tuple[list[Entry], int]:
    """Return the whole lines from `offset` on, and the offset after them."""
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read()
    length = content.rfind(b"\n") + 1
    return _entries(content[:length]), offset + length


def last_status(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in reversed(entries) if "status" in entry), None)


def _entries(content: bytes) -> list[Entry]:
    entries = []
    for line in content.splitlines():
        # A power cut can garble lines after the last sync. A resumed run logs those steps again.
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries
