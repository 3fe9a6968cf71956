"""A run's local folder, and the lock that makes one process its only writer."""

import contextlib
import os
import socket
from collections.abc import Iterator

from filelock import FileLock, Timeout

from orchestrator.errors import UserError
from orchestrator.mounts import lock_folder
from orchestrator.store.tracking.store import Store


class RunBusy(UserError):
    """Another process is writing the run."""


class RunFolder:
    def __init__(self, store: Store, run_id: str) -> None:
        self.run_id = run_id
        self._store = store
        self.path = store.home / "runs" / run_id
        self.files = self.path / "files"  # mirrored to the run's artifacts
        self.journal = self.path / "journal.jsonl"
        self.delivered = self.path / "delivered.json"
        self._holder = self.path / "holder.txt"
        self._unreported = self.path / "unreported"
        self._marker = store.pending_folder / run_id
        # The system frees both locks when their process dies. A process that only tests the writer's lock
        # holds the gate meanwhile, so that a new writer waits instead of reporting the run as busy.
        locks = lock_folder(store.home) / "runs" / run_id
        self._writer = FileLock(locks / "writer.lock", thread_local=False)
        self._gate = FileLock(locks / "gate.lock")

    def acquire(self, name: str, wait_s: float = 0) -> None:
        with self._gate:
            try:
                self._writer.acquire(timeout=wait_s)
            except Timeout:
                raise RunBusy(
                    f"Run {name} is being trained by {self._holder.read_text('utf-8')}.\n"
                    "Wait for that process or stop it. To train a second copy, pass resume=never."
                ) from None
            try:
                self.files.mkdir(parents=True, exist_ok=True)
                self._holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", "utf-8")
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        self._writer.release()

    @contextlib.contextmanager
    def if_free(self) -> Iterator[bool]:
        """Yield whether no process is writing the run. New writers wait until the block ends."""
        with self._gate, contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._writer.acquire(blocking=False))
                free = True
            except Timeout:
                free = False
            yield free

    @property
    def is_pending(self) -> bool:
        return self._marker.exists()

    def mark_pending(self) -> None:
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    def mark_delivered(self) -> None:
        self._store.on_delivered(self.run_id)
        self._marker.unlink(missing_ok=True)

    @property
    def is_unreported(self) -> bool:
        """Return whether the command that trains it has yet to give its result."""
        return self._unreported.exists()

    def mark_unreported(self) -> None:
        self._unreported.touch()

    def mark_reported(self) -> None:
        self._unreported.unlink(missing_ok=True)
