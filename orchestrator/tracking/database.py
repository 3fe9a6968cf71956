"""The local SQLite store: created whole or not at all, checked, and mended when its folder has moved."""

import re
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import unquote

from orchestrator.compat import mlflow as compat
from orchestrator.errors import UserError
from orchestrator.files import UNFINISHED_SUFFIX, unfinished_name
from orchestrator.terminal import note

_START_ANEW = "Move it away to start a new store, or pass another tracking.uri."
_FIXES = {
    sqlite3.SQLITE_BUSY: "Close the program that is writing to it, then run the same command again.",
    sqlite3.SQLITE_FULL: "Make room, then run the same command again.",
    sqlite3.SQLITE_CANTOPEN: "Check that it is a file, and that you may read it.",
    sqlite3.SQLITE_READONLY: "Check that you may write to it and to its folder.",
    sqlite3.SQLITE_NOTADB: _START_ANEW,
}
# Kept on MLflow's default experiment: where the store was when we last opened it.
_FOLDER_TAG = "orchestrator.store_folder"
_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def sqlite_uri(database: Path) -> str:
    if re.search("[%?]", str(database)):
        from sqlalchemy import URL

        return str(URL.create("sqlite", database=database.as_posix()))
    return f"sqlite:///{database.as_posix()}"


def location(path: Path) -> str:
    """A path as an artifact location. MLflow reads even a plain path as a URL."""
    return path.as_uri() if re.search(r"[%#?;]|^\w:", str(path)) else str(path)


@contextmanager
def connected(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        # `mode=rw` never creates the file, and can roll back what a killed writer left, as `ro` cannot.
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", timeout=60, uri=True)) as connection:
            yield connection
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        fix = _FIXES.get(primary_code, "Restore it from a backup, or move it away to start a new store.")
        raise UserError(f"Cannot use the MLflow store {database}: {error}.\n{fix}") from None


def create_database(database: Path) -> None:
    """A kill during MLflow's own creation leaves a store that will not open. The caller holds a lock."""
    for leftover in database.parent.glob(f".{database.name}.*{UNFINISHED_SUFFIX}*"):
        leftover.unlink()
    unfinished = unfinished_name(database)
    create_tables(unfinished)
    unfinished.replace(database)


def create_tables(file: Path) -> None:
    compat.create_tables(sqlite_uri(file), location(file.parent / "mlruns"))


def check_schema(database: Path) -> None:
    """Left alone, MLflow migrates some older stores unasked, and advises an upgrade for newer ones."""
    with connected(database) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        is_mlflows = {"alembic_version", "experiments"} <= tables
        rows = is_mlflows and connection.execute("SELECT version_num FROM alembic_version").fetchall()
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


def mend_locations(database: Path) -> None:
    """Artifact locations are absolute. Point those under the store's old folder at its present one."""
    with connected(database) as connection:
        if _recorded_folder(connection) == str(database.parent):
            return
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            old = _recorded_folder(connection)
            if old and old != str(database.parent) and _relocate(connection, old, database.parent):
                note(f"The store has moved here from {old}; its artifact locations now follow it.")
            connection.execute(
                "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, 0)",
                (_FOLDER_TAG, str(database.parent)),
            )


def _recorded_folder(connection: sqlite3.Connection) -> str | None:
    query = "SELECT value FROM experiment_tags WHERE experiment_id = 0 AND key = ?"
    row = connection.execute(query, (_FOLDER_TAG,)).fetchone()
    return row[0] if row else None


def _relocate(connection: sqlite3.Connection, old: str, new: Path) -> int:
    old_prefix = old.replace("\\", "/").strip("/") + "/"

    def relocated(uri: str | None) -> str | None:
        path = unquote(uri.removeprefix("file:")) if uri and uri.startswith("file:") else uri or ""
        path = path.lstrip("/")
        return location(new / path.removeprefix(old_prefix)) if path.startswith(old_prefix) else uri

    connection.create_function("relocated", 1, relocated)
    return sum(
        connection.execute(
            f"UPDATE {table} SET {column} = relocated({column}) WHERE {column} != relocated({column})"
        ).rowcount
        for table, column in _LOCATION_COLUMNS
    )
