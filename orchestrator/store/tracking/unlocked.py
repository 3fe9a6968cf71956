"""Use a SQLite file on a file system whose locks do not work, under a lock on this machine's own disk."""

import functools
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from orchestrator.mounts import lock_folder


class _GuardedConnection(sqlite3.Connection):
    """It takes no locks itself, so it may be used only while `guard` is held."""

    guard: BaseFileLock


@contextmanager
def connect_guarded(database: Path) -> Iterator[sqlite3.Connection]:
    with _guard(database), closing(_connect(database)) as connection:
        yield connection


@functools.cache
def guard_mlflow(database: Path) -> None:
    """Have this process's MLflow hold the same lock for as long as it uses a connection to the database."""
    from sqlalchemy import Engine, Pool, event

    def connect(_dialect: Any, _record: Any, arguments: list, _options: dict) -> sqlite3.Connection | None:
        if arguments and arguments[0] == str(database):
            return _connect(database)
        return None

    event.listen(Engine, "do_connect", connect)
    if not event.contains(Pool, "checkout", _take):
        event.listen(Pool, "checkout", _take)
        event.listen(Pool, "checkin", _release)


def _take(connection: Any, record: Any, _proxy: Any) -> None:
    if isinstance(connection, _GuardedConnection):
        connection.guard.acquire()
        record.record_info["guard"] = connection.guard


def _release(_connection: Any, record: Any) -> None:
    # A connection that has failed comes back as None, so its lock is kept with the pool's record.
    if guard := record.record_info.pop("guard", None):
        guard.release()


def _connect(database: Path) -> sqlite3.Connection:
    address = f"{database.as_uri()}?mode=rw&nolock=1"
    connection = sqlite3.connect(address, uri=True, check_same_thread=False, factory=_GuardedConnection)
    connection.guard = _guard(database)
    return connection


@functools.cache
def _guard(database: Path) -> BaseFileLock:
    """Return the one lock of a database, so that a thread can open a second connection within a first."""
    return FileLock(lock_folder(database.parent) / f"{database.name}.lock")
