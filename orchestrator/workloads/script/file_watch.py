"""Watch the files that a script opens. Those that it reads belong to the identity of its run."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from orchestrator.compat.native_files import NATIVE_OPEN, report_native_opens
from orchestrator.compat.patches import Patches
from orchestrator.data.read.sources.watch import is_a_librarys_own_business, may_be_data
from orchestrator.mounts import machine_folder
from orchestrator.store.tracking.journal import Journal
from orchestrator.terminal import listed
from orchestrator.workloads.script.file_history import (
    FILE,
    Content,
    Event,
    FileFacts,
    changed_inputs,
    read_history,
)

_EVENTS = ("open", NATIVE_OPEN, "os.rename", "os.remove", "sqlite3.connect")
_OUR_THREADS = ("orchestrator-mirror", "orchestrator-saver")
# Where libraries keep their fonts, caches and settings, besides the hidden folders at home.
_FOLDERS_OF_LIBRARIES = ("/usr/lib/", "/usr/share/", os.path.join(sys.prefix, "share", ""))


class FileWatch:
    """Keeps a run's file history while its script runs, and compares this start with the earlier ones.

    Args:
        files: The run's files.
        home: The folder of the store's own files, which are none of the script's.

    Attributes:
        is_training: Whether a call of `fit` has begun.
        has_read_own_file: Whether the script has read what an earlier start of this run wrote.
        has_read_own_checkpoint: Whether that was written from the first call of `fit` on.
    """

    def __init__(self, files: Path, home: Path) -> None:
        self.is_training = False
        self.has_read_own_file = False
        self.has_read_own_checkpoint = False
        self._journal_path = files / FILE
        self._home = home.absolute()
        self._own_locks = machine_folder() / "locks"
        self._folder = Path.cwd()
        self._has_history = self._journal_path.exists()
        self._history = read_history(self._journal_path)
        self._inputs = [path for path, facts in self._history.items() if not facts.is_written]
        self._journal: Journal | None = None  # while the script is watched
        self._process = os.getpid()
        self._started_ns = time.time_ns()
        self._lock = threading.RLock()
        self._is_busy = False
        self._opened: set[str] = set()  # in this start
        self._being_written: set[str] = set()
        self._databases: set[str] = set()  # which the script may be writing, unseen
        self._surprises: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.closing(Journal(self._journal_path)) as self._journal, Patches() as patches:
            report_native_opens(patches)
            patches.listen(_EVENTS, self._on_event)
            try:
                yield
            finally:
                self.note_finished_writes()
                with self._lock:
                    self._journal = None

    def difference_at_start(self) -> str | None:
        """Say which of the files that earlier starts have read are changed, if any."""
        changed = changed_inputs(self._history, self._folder)
        if changed:
            return f"{listed(changed, 3)} changed"
        return None

    def difference_before_fit(self) -> str | None:
        """Say how the files so far differ from those that led to a stored call of `fit`, if they do."""
        gone = [path for path in self._inputs if not (self._folder / path).exists()]
        self._inputs = []
        if gone:
            return f"{listed(gone, 3)} disappeared"
        if self._surprises:
            return f"the script reads another {listed(self._surprises, 3)}"
        return None

    def written(self) -> list[Path]:
        """Return the files that any start of the run has written, from its first call of `fit` on."""
        with self._lock:
            return [self._folder / path for path, facts in self._history.items() if facts.is_saved]

    def note_finished_writes(self) -> None:
        """Record what the script's writes have left, so that a later change by someone else can be told."""
        if not (self._being_written or self._databases) or os.getpid() != self._process:
            return
        with self._busy():
            for path in [path for path in self._databases if self._is_database_written(path)]:
                self._record(path, "appended")
                self._databases.remove(path)
            still_open = {file.path for file in psutil.Process().open_files()}
            for path in sorted(self._being_written):
                file = self._folder / path
                if file.is_file() and os.path.realpath(file) not in still_open:
                    self._record(path, "closed", Content.of(file, is_output=True))
                    self._being_written.remove(path)

    def _on_event(self, event: str, arguments: tuple) -> None:
        if os.getpid() != self._process or is_a_librarys_own_business():
            return
        if threading.current_thread().name.startswith(_OUR_THREADS):
            return
        with self._lock:
            if self._journal and not self._is_busy:
                with self._busy():
                    self._handle(event, arguments)

    def _handle(self, event: str, arguments: tuple) -> None:
        path = self._name_of(arguments[0])
        if event in ("os.rename", "os.remove"):
            if path in self._history:
                self._note_write(path)
                self._being_written.discard(path)
            if event == "os.rename" and (target := self._name_of(arguments[1])):
                self._note_write(target)
        elif not path:
            return
        elif event == "sqlite3.connect":
            self._note_database(path)
        elif arguments[2] & os.O_APPEND:
            if not self._history.get(path, FileFacts()).is_log:
                self._record(path, "appended")
        elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._note_write(path)
        else:
            self._note_read(path)

    def _note_database(self, path: str) -> None:
        """Take a database for an input until the script writes to it, and for a log from then on."""
        if self._history.get(path, FileFacts()).is_log:
            return
        if (self._folder / path).is_file():
            self._note_read(path)
            self._databases.add(path)
        else:
            self._record(path, "appended")

    def _is_database_written(self, path: str) -> bool:
        file = self._folder / path
        write_ahead_log = Path(f"{file}-wal")
        has_pending_writes = write_ahead_log.exists() and write_ahead_log.stat().st_size > 0
        return has_pending_writes or self._history[path].has_changed(file)

    def _note_write(self, path: str) -> None:
        self._opened.add(path)
        if path not in self._being_written:
            self._being_written.add(path)
            if self.is_training:
                self._record(path, "saved")
            else:
                self._record(path, "wrote")

    def _note_read(self, path: str) -> None:
        file = self._folder / path
        facts = self._history.get(path)
        is_first_use = path not in self._opened
        if (not is_first_use and facts and facts.is_read) or not file.is_file():
            if path in self._being_written:
                self.note_finished_writes()
            return
        self._opened.add(path)
        if path in self._being_written:
            self._record(path, "read")
            self.note_finished_writes()
            return
        status = file.stat()
        if is_first_use and max(status.st_mtime_ns, status.st_ctime_ns) >= self._started_ns:
            self._record(path, "wrote")  # by native code or another program, which the script has called
        elif is_first_use:
            self._compare(path, facts)
        facts = self._history.get(path, FileFacts())
        if facts.content is None or not facts.is_read or facts.has_changed(file):
            self._record(path, "read", Content.of(file, facts.is_saved))

    def _compare(self, path: str, facts: FileFacts | None) -> None:
        if facts is None:
            # A loader may read further than it had when the run was killed.
            if self._has_history and not self.is_training:
                self._surprises.append(path)
        elif facts.has_changed(self._folder / path):
            self._surprises.append(path)
        elif facts.is_written:
            self.has_read_own_file = True
            self.has_read_own_checkpoint |= facts.is_saved

    def _record(self, path: str, event: Event, content: Content | None = None) -> None:
        if not self._journal:
            return
        fields = None
        if content:
            fields = dataclasses.astuple(content)
        self._journal.append(path=path, event=event, content=fields)
        self._history.setdefault(path, FileFacts()).add(event, content)

    def _name_of(self, opened: Any) -> str | None:
        """Return the path that a file is recorded under, or None if it is none of the script's own."""
        if not isinstance(opened, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(opened))
        if os.path.basename(path).startswith("mlflow.db"):
            return None
        if not may_be_data(path) or f"{os.sep}.git{os.sep}" in path:
            return None
        file = Path(path)
        if file.is_relative_to(self._own_locks):
            return None
        # A trial's working folder lies among the store's files.
        if file.is_relative_to(self._home) and not file.is_relative_to(self._home / "trials"):
            return None
        if file.is_relative_to(self._folder):
            return str(file.relative_to(self._folder))
        if path.startswith((*_FOLDERS_OF_LIBRARIES, os.path.expanduser("~/."))):
            return None
        return path

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Let our own reading go unseen, and keep its errors from the script."""
        with self._lock, contextlib.suppress(OSError, ValueError, psutil.Error):
            was_busy = self._is_busy
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = was_busy
