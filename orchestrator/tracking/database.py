"""The local SQLite store: created whole or not at all, and mended when its folder has moved."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from orchestrator.errors import UserError
from orchestrator.files import UNFINISHED_SUFFIX, unfinished_name
from orchestrator.terminal import note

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


def ensure_database(database: Path, lock: Path) -> None:
    """MLflow's own creation fails when processes race, and a kill leaves a store that will not open."""
    if database.is_file() and database.stat().st_size:
        return
    with FileLock(lock):
        if database.is_file() and database.stat().st_size:
            return
        for leftover in database.parent.glob(f".{database.name}.*{UNFINISHED_SUFFIX}*"):
            leftover.unlink()
        unfinished = unfinished_name(database)
        create_tables(unfinished)
        unfinished.replace(database)


def create_tables(file: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(sqlite_uri(file), location(file.parent / "mlruns"))
    # This also drops connections to an earlier store of this name that was deleted under a live process.
    for engine in SqlAlchemyStore._engine_map.values():
        engine.dispose()


def mend_locations(database: Path) -> None:
    """Artifact locations are absolute. Point those under the store's old folder at its present one."""
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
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
    except sqlite3.Error as error:
        raise UserError(
            f"Cannot open the MLflow store {database}: {error}.\n"
            "Repair or move that file, or pass another tracking.uri."
        ) from None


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
