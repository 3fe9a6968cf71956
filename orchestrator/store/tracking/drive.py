"""The local store on a mounted drive, where the database may be torn or out of date on the next machine.

The runs' journals are the record there. The database has a receipt for each run, which says how much of the
journal it holds, and a seal, which shows whether it is as this machine last left it.
A third tag has the version of both.
"""

import functools
import json
import shutil
import socket
import sqlite3
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from orchestrator.compat import mlflow as compat
from orchestrator.errors import UserError, refuse_newer_format
from orchestrator.files import link_or_copy, whole_file, write_atomically
from orchestrator.mounts import abilities, stand_in
from orchestrator.store.tracking import presence, recovery, tags
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.journal import last_status, read_entries
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.sqlite import (
    SqliteStore,
    connected,
    read_store_tag,
    read_store_tags,
    sqlite_uri,
    write_store_tags,
)
from orchestrator.store.tracking.store import RunInfo
from orchestrator.store.tracking.unlocked import guard_mlflow
from orchestrator.terminal import listed, note, warn

FORMAT = 1
_FORMAT_TAG = "orchestrator.drive_format"
_SEAL = "orchestrator.seal"
_RECEIPT = "orchestrator.receipt."
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_INSERT_RUN = """
    INSERT INTO runs (run_uuid, name, user_id, start_time, artifact_uri, experiment_id,
                      status, source_type, source_name, entry_point_name, source_version, lifecycle_stage)
    VALUES (?, ?, ?, ?, ?, ?, 'RUNNING', 'UNKNOWN', '', '', '', 'active')
"""


class DriveStore(SqliteStore):
    @property
    def has_locks(self) -> bool:
        return abilities(self.database.parent).locks

    @property
    def backup(self) -> Path:
        return self.home / "backups" / self.name

    @functools.cached_property
    def client(self) -> Any:
        presence.announce(self.pending_folder)
        if not self.has_locks:
            guard_mlflow(self.database)
        return super().client

    def recover(self) -> None:
        presence.refuse_if_used_elsewhere(self.pending_folder, self.database.parent)
        if self._is_sealed() or not (self.exists or self._has_records()):
            return
        with self.lock("recovery"):
            if self._is_sealed():
                return
            self._replace_if_damaged()
            self.check()
            self.prepare()
            confirmed = self._check_runs()
            self._back_up()
            self._seal(confirmed)

    def check(self) -> None:
        super().check()
        if self.exists:
            refuse_newer_format(self.database, int(self._tag(_FORMAT_TAG) or FORMAT), FORMAT)

    def prepare_meanwhile(self) -> None:
        self.prepare()

    def create_run(self, experiment_id: str, name: str, run_tags: Mapping[str, str]) -> str:
        run = self.get_run(super().create_run(experiment_id, name, run_tags))
        creation = recovery.Creation(
            store=self.name,
            experiment=self.experiment_names()[experiment_id],
            name=name,
            start_ms=round(run.start_time * 1000),
            artifacts="/".join(run.artifact_uri.split("/")[-3:]),
            tags={**run_tags, tags.NAME: name},
        )
        folder = RunFolder(self, run.id)
        self._seal({run.id: None})
        recovery.record_creation(folder, creation)
        return run.id

    def on_delivered(self, run_id: str) -> None:
        folder = RunFolder(self, run_id)
        if folder.journal.exists():
            recovery.record_files(folder)
            self._seal({run_id: {"size": folder.journal.stat().st_size, "host": socket.gethostname()}})

    def _read_runs(self, condition: str, values: Sequence[str]) -> Iterator[RunInfo]:
        # All at once, so that a slow caller does not hold the database's lock.
        return iter(list(super()._read_runs(condition, values)))

    def _create(self) -> None:
        """Create the tables on this machine's own disk, as that takes thousands of small writes."""
        with tempfile.TemporaryDirectory() as scratch:
            empty = Path(scratch, "mlflow.db")
            compat.create_tables(sqlite_uri(empty), self.artifact_root)
            write_atomically(self.database, empty.read_bytes())

    def _has_records(self) -> bool:
        return self.backup.exists() or any(self.home.glob("runs/*/journal.jsonl"))

    @property
    def _seal_files(self) -> list[Path]:
        """Return where the seal is kept beside the database: on this machine, and on the drive.

        The second shows that another machine was here, even if none of its writes to the database arrived.
        """
        name = f"{self.name}.seal"
        return [stand_in(self.home, "locks") / name, self.backup.with_name(name)]

    def _is_sealed(self) -> bool:
        with suppress(FileNotFoundError, UserError):
            own, shared = (file.read_text("ascii", "replace") for file in self._seal_files)
            return own == shared == self._tag(_SEAL)
        return False

    def _seal(self, receipts: Mapping[str, Any]) -> None:
        """Write these receipts, by run id, and a new seal."""
        seal = uuid.uuid4().hex
        values = {_RECEIPT + run_id: json.dumps(receipt) for run_id, receipt in receipts.items()}
        with connected(self.database) as connection, connection:
            write_store_tags(connection, values | {_SEAL: seal, _FORMAT_TAG: str(FORMAT)})
            for file in self._seal_files:
                write_atomically(file, seal)

    def _tag(self, key: str) -> str | None:
        with connected(self.database) as connection:
            return read_store_tag(connection, key)

    def _replace_if_damaged(self) -> None:
        """Leave a sound database, or none. A file that is not known to be our store is left to `check`."""
        if self.exists and (_is_sound(self.database) or not self._has_records()):
            return
        aside = self.database.with_name(f"{self.name}.damaged-{int(time.time())}")
        if self.exists:
            warn(
                f"{self.database} is damaged. It is kept as {aside.name}, and rebuilt from the runs' records."
            )
        for suffix in ("-journal", ""):
            with suppress(FileNotFoundError):
                Path(f"{self.database}{suffix}").replace(f"{aside}{suffix}")
        if self.backup.exists() and self.backup.stat().st_size and _is_sound(self.backup):
            with whole_file(self.database) as copy:
                shutil.copyfile(self.backup, copy)

    def _back_up(self) -> None:
        """Keep a copy of what no journal has, such as the registry and what was edited in MLflow's UI."""
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "mlflow.db")
            with connected(self.database) as connection, closing(sqlite3.connect(copy)) as target:
                connection.backup(target)
            link_or_copy(copy, self.backup)

    def _check_runs(self) -> dict[str, Any]:
        """Mend every run that may need it. Return new receipts for those that need no further check."""
        with connected(self.database) as connection:
            receipts = read_store_tags(connection, _RECEIPT)
        confirmed = {}
        for journal in sorted(self.home.glob("runs/*/journal.jsonl")):
            folder = RunFolder(self, journal.parent.name)
            key = _RECEIPT + folder.run_id
            receipt = json.loads(receipts.get(key, "null")) or {"size": 0, "host": None}
            size = journal.stat().st_size
            if receipt == {"size": size, "host": None}:
                continue
            with folder.if_free() as is_free:
                is_whole = is_free and self._check_run(folder, receipt["size"], key in receipts)
            # The machine that wrote the files may see them before they are uploaded.
            if is_whole and receipt["host"] != socket.gethostname():
                confirmed[folder.run_id] = {"size": size, "host": None}
        return confirmed

    def _check_run(self, folder: RunFolder, received: int, was_known: bool) -> bool:
        """Mend one run, of whose journal the database has `received` bytes. Return whether it was whole."""
        entries, size = read_entries(folder.journal, 0)
        creation = recovery.creation_in(entries)
        found = list(self._read_runs("run_uuid = ?", [folder.run_id]))
        if not found:
            # A receipt without a run is what `mlflow gc` leaves.
            if was_known or not creation or creation.store != self.name:
                return False
            self._insert_run(folder.run_id, creation)
            note(f"Run {creation.name} was missing from {self.name}, and is put back from its journal.")
        elif last_status(entries) is None:
            return False  # another process has just created it
        elif not (creation or received):
            return False  # it comes from another disk, where its database was safe
        run = self.get_run(folder.run_id)
        lost = recovery.lost_files(folder, entries, Artifacts(self, run.artifact_uri).folder)
        if lost:
            recovery.mark_unfinished(folder)
            warn(
                f"{run.name} had finished, but {listed(lost, 3)} did not reach the drive. "
                "It is marked KILLED, and the same command finishes it again."
            )
        elif received == size:
            return True
        recovery.deliver_again(folder, min(received, size))
        return False

    def _insert_run(self, run_id: str, creation: recovery.Creation) -> None:
        """Write the run's rows, as MLflow's client cannot create a run with a given id."""
        experiment_id = self.experiment_id(creation.experiment)
        if tags.PARENT not in creation.tags:
            self.next_number(experiment_id)  # so that no later run gets its name
        artifacts = f"{self.artifact_root}/{creation.artifacts}"
        user = creation.tags.get(tags.USER)
        row = (run_id, creation.name, user, creation.start_ms, artifacts, experiment_id)
        with connected(self.database) as connection, connection:
            connection.execute(_INSERT_RUN, row)
            connection.executemany(
                "INSERT INTO tags (run_uuid, key, value) VALUES (?, ?, ?)",
                [(run_id, key, value) for key, value in creation.tags.items()],
            )


def _is_sound(database: Path) -> bool:
    with connected(database) as connection:
        try:
            return bool(connection.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",))
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in _DAMAGE:
                return False
            raise
