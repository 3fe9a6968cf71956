"""The local store, and all the queries in the project.

MLflow's client writes the runs. We read the file directly, because importing MLflow takes seconds, and its
ORM takes a minute over thousands of runs.
"""

import atexit
import functools
import math
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from orchestrator.compat import mlflow as compat
from orchestrator.errors import UserError, writing_to
from orchestrator.files import UNFINISHED_SUFFIX, unfinished_name, workspace
from orchestrator.mounts import abilities
from orchestrator.redaction import text_redactor
from orchestrator.runtime.cluster import ray_job
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import MetricPoint, Query, RunInfo, Store, metric_value
from orchestrator.store.tracking.unlocked import connect_guarded
from orchestrator.terminal import note

_START_ANEW = "Move it away to start a new store, or pass another tracking.uri."
_FIXES = {
    sqlite3.SQLITE_BUSY: "Close the program that is writing to it, then run the same command again.",
    sqlite3.SQLITE_FULL: "Make room, then run the same command again.",
    sqlite3.SQLITE_CANTOPEN: "Check that it is a file, and that you may read it.",
    sqlite3.SQLITE_READONLY: "Check that you may write to it and to its folder.",
    sqlite3.SQLITE_NOTADB: _START_ANEW,
}
_FOLDER_TAG = "orchestrator.store_folder"  # of the store: where it was when we last opened it
_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_RUNS = """
    SELECT run_uuid, runs.name, status, experiment_id, start_time, end_time, artifact_uri
    FROM runs JOIN experiments USING (experiment_id) WHERE {} ORDER BY start_time DESC, run_uuid
"""
_TAGGED = "SELECT run_uuid FROM tags WHERE key = ?"
_CURVE = "SELECT step, value, is_nan, timestamp FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step"
_ACTIVE = "runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active'"


class SqliteStore(Store):
    """A store in one SQLite file, with its artifacts in `mlruns/` beside it."""

    owner = "local"

    def __init__(self, database: Path) -> None:
        self.database = database
        self.name = database.name
        self.uri = self.shown_uri = sqlite_uri(database)
        self.artifact_root: str = _location(database.parent / "mlruns")
        self.is_default = database == Path("mlflow.db").resolve()
        # Beside the database, so that all who share it share its locks.
        self.home = database.parent / workspace().name
        self._creator: subprocess.Popen[bytes] | None = None

    @property
    def exists(self) -> bool:
        return self.database.is_file() and self.database.stat().st_size > 0

    def check(self) -> None:
        ray_job.require_lasting(self.home)
        if self.exists or self.database.is_dir():
            _check_schema(self.database)

    def prepare(self) -> None:
        if not self.exists:
            compat.import_mlflow()  # before the lock, so that others do not wait for it
            fix = "Work in a folder that you can write to, or pass tracking.uri=..."
            with writing_to(self.database, fix), self.lock("create"):
                if not self.exists:
                    self._create()
        _follow_move(self.database)

    def prepare_meanwhile(self) -> None:
        # Importing TensorFlow takes as long as creating a store, and leaves a core idle.
        can_create = os.path.isdir(self.database.parent) and os.access(self.database.parent, os.W_OK)
        if "tensorflow" in sys.modules or not can_create:
            self.prepare()
            return
        command = [sys.executable, "-m", __package__, str(self.database)]
        silent = subprocess.DEVNULL
        self._creator = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent)
        atexit.register(self._creator.wait)
        atexit.register(self._creator.kill)

    @functools.cached_property
    def client(self) -> Any:
        if self._creator:
            compat.import_mlflow()
            self._creator.wait()
            self.prepare()  # if that failed, this says why
        return super().client

    def experiment_names(self) -> dict[str, str]:
        with connected(self.database) as connection:
            sql = "SELECT experiment_id, name FROM experiments WHERE lifecycle_stage = 'active'"
            return {str(number): name for number, name in connection.execute(sql)}

    def search(self, query: Query) -> Iterator[RunInfo]:
        conditions = [_ACTIVE]
        values = []
        for condition, value in [
            ("experiment_id = ?", query.experiment_id),
            ("runs.name = ?", query.name),
            ("instr(run_uuid, ?) = 1", query.id_prefix or None),
            (f"run_uuid NOT IN ({_TAGGED})", None if query.trials else tags.PARENT),
        ]:
            if value is not None:
                conditions.append(condition)
                values.append(value)
        for pair in query.tagged.items():
            conditions.append(f"run_uuid IN ({_TAGGED} AND value = ?)")
            values += pair
        if self.exists:
            yield from self._read_runs(" AND ".join(conditions), values)

    def get_run(self, run_id: str) -> RunInfo:
        if found := list(self._read_runs("run_uuid = ?", [run_id])):
            return found[0]
        raise UserError(f"There is no run {run_id} in {self.shown_uri}.")

    def curves(self, runs: Sequence[RunInfo], key: str) -> dict[str, list[MetricPoint]]:
        with connected(self.database) as connection:
            return {
                run.id: [
                    MetricPoint(step, math.nan if is_nan else metric_value(value), time_ms / 1000)
                    for step, value, is_nan, time_ms in connection.execute(_CURVE, (run.id, key))
                ]
                for run in runs
                if key in run.metrics
            }

    def _create(self) -> None:
        """Create it under another name first: a kill during MLflow's work leaves a store that won't open."""
        for leftover in self.database.parent.glob(f".{self.name}.*{UNFINISHED_SUFFIX}*"):
            leftover.unlink()
        unfinished = unfinished_name(self.database)
        compat.create_tables(sqlite_uri(unfinished), self.artifact_root)
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        unfinished.replace(self.database)

    def _read_runs(self, condition: str, values: Sequence[str]) -> Iterator[RunInfo]:
        redact = text_redactor()
        with connected(self.database) as connection:

            def rows(columns: str, table: str, run_id: str) -> sqlite3.Cursor:
                return connection.execute(f"SELECT {columns} FROM {table} WHERE run_uuid = ?", (run_id,))

            # Each query is read to its end before a run is yielded: an open cursor would block writers.
            # The status is read first, so a run that reads as FINISHED has all its records.
            for row in connection.execute(_RUNS.format(condition), values).fetchall():
                params = dict(rows("key, value", "params", row[0]))
                run_tags = dict(rows("key, value", "tags", row[0]))
                latest = rows("key, value, is_nan", "latest_metrics", row[0])
                metrics = {key: math.nan if is_nan else value for key, value, is_nan in latest}
                yield RunInfo.from_row(row, params, metrics, run_tags, redact)


def sqlite_uri(database: Path) -> str:
    if re.search("[%?]", str(database)):
        from sqlalchemy import URL

        return str(URL.create("sqlite", database=database.as_posix()))
    return f"sqlite:///{database.as_posix()}"


def _location(path: Path) -> str:
    """Return a path as an artifact location. MLflow reads even a plain path as a URL."""
    if re.search(r"[%#?;]|^\w:", str(path)):
        return path.as_uri()
    return str(path)


@contextmanager
def connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with _connection(database) as connection:
            yield connection
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        fix = _FIXES.get(primary_code, "Restore it from a backup, or move it away to start a new store.")
        raise UserError(f"Cannot use the MLflow store {database}: {error}.\n{fix}") from None


def _connection(database: Path) -> AbstractContextManager[sqlite3.Connection]:
    if not abilities(database.parent).locks:
        return connect_guarded(database)
    # `mode=rw` never creates the file, and can roll back what a killed writer left, as `ro` cannot.
    return closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", timeout=60, uri=True))


def _check_schema(database: Path) -> None:
    """Refuse another schema. MLflow would migrate some older stores unasked, and misjudge newer ones."""
    with connected(database) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        rows = []
        if {"alembic_version", "experiments"} <= tables:
            rows = connection.execute("SELECT version_num FROM alembic_version").fetchall()
    if not rows:
        raise UserError(f"{database} is a database, but not an MLflow store.\n{_START_ANEW}")
    revision = rows[0][0]
    known, superseded = compat.schema_revisions()
    if revision in superseded:
        raise UserError(
            f"The MLflow store {database} was written by an older MLflow than the one installed.\n"
            f"Keep a copy of that file, then run: mlflow db upgrade {shlex.quote(sqlite_uri(database))}"
        )
    if known and revision not in known:
        raise UserError(
            f"The MLflow store {database} was written by a newer MLflow than the one installed.\n"
            "Run `pip install --upgrade mlflow`, or pass another tracking.uri."
        )


def read_store_tags(connection: sqlite3.Connection, prefix: str) -> dict[str, str]:
    """Return the store's own tags that start with `prefix`. They are kept on MLflow's default experiment."""
    sql = "SELECT key, value FROM experiment_tags WHERE experiment_id = 0 AND instr(key, ?) = 1"
    return dict(connection.execute(sql, (prefix,)))


def read_store_tag(connection: sqlite3.Connection, key: str) -> str | None:
    return read_store_tags(connection, key).get(key)


def write_store_tags(connection: sqlite3.Connection, values: Mapping[str, str]) -> None:
    sql = "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, 0)"
    connection.executemany(sql, values.items())


def _follow_move(database: Path) -> None:
    """Point the artifact locations, which are absolute, from the store's old folder at its present one."""
    folder = str(database.parent)
    with connected(database) as connection:
        if read_store_tag(connection, _FOLDER_TAG) == folder:
            return
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            old = read_store_tag(connection, _FOLDER_TAG)
            if old and old != folder and _relocate(connection, old, database.parent):
                note(f"The store has moved here from {old}; its artifact locations now follow it.")
            write_store_tags(connection, {_FOLDER_TAG: folder})


def _relocate(connection: sqlite3.Connection, old: str, new: Path) -> int:
    old_prefix = old.replace("\\", "/").strip("/") + "/"

    def relocated(uri: str | None) -> str | None:
        path = uri or ""
        if path.startswith("file:"):
            path = unquote(path.removeprefix("file:"))
        path = path.lstrip("/")
        if path.startswith(old_prefix):
            return _location(new / path.removeprefix(old_prefix))
        return uri

    connection.create_function("relocated", 1, relocated)
    changed = 0
    for table, column in _LOCATION_COLUMNS:
        sql = f"UPDATE {table} SET {column} = relocated({column}) WHERE {column} != relocated({column})"
        changed += connection.execute(sql).rowcount
    return changed
