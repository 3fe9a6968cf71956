"""From an address to an open store: choose its form, check it, and deliver what dead processes left."""

import os
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.compat.mlflow import NAMED_STORES, import_mlflow, is_outage, local_path
from orchestrator.errors import UserError
from orchestrator.mounts import abilities
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.delivery import Delivery, RunLost
from orchestrator.store.tracking.drive import DriveStore
from orchestrator.store.tracking.journal import Journal
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.server import ServerStore
from orchestrator.store.tracking.sqlite import SqliteStore
from orchestrator.store.tracking.store import RunInfo, Store, describe
from orchestrator.terminal import count, note, warn


def store_at(uri: str | None) -> Store:
    """The store at an address, or else at MLFLOW_TRACKING_URI, or else in this folder. It is not opened."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    database = _database_of(uri)
    if not database:
        return ServerStore(uri)
    if abilities(database.parent).is_drive:
        return DriveStore(database)
    return SqliteStore(database)


def open_store(uri: str | None = None, create: bool = True) -> Store:
    """Raises UserError if it cannot be used. With `create=False`, a local store that is absent stays so."""
    store = store_at(uri)
    store.recover()
    store.check()
    if create or store.exists:
        store.prepare()
        settle_runs(store)
    return store


def open_store_for_training(uri: str | None) -> Store:
    """Like `open_store`, for a command that has slow imports ahead of its first write."""
    store = open_store(uri, create=False)
    if not store.exists:
        store.prepare_meanwhile()
    return store


def settle_runs(store: Store) -> None:
    """For each run that no process is writing, deliver its unsent records. Mark it KILLED if it died."""
    for marker in sorted(store.unsettled.glob("*")):
        try:
            _settle(store, RunFolder(store, marker.name))
        except Exception as error:  # another run's trouble must not stop this command
            warn(f"run {marker.name} has records that MLflow did not take yet: {describe(error)}")
            if is_outage(error):
                return


def restore_artifacts(store: Store, run: RunInfo) -> None:
    """Give MLflow again those of a run's files that it has lost, as when `mlruns/` was deleted."""
    folder = RunFolder(store, run.id)
    if not (store.is_ours(run.tags) and folder.journal.exists()):
        return
    delivery = Delivery(store, folder)
    with store.errors():
        missing = delivery.mirrored_files().keys() - Artifacts(store, run.artifact_uri).names()
    if missing:
        note(f"Putting back {count(len(missing), 'file')} of {run.name} that MLflow lacks.")
        folder.mark_unsettled()
        settle_runs(store)
        with folder.if_free() as is_free, store.errors():
            if is_free and run.status == "FINISHED":
                delivery.send_model()


def _settle(store: Store, folder: RunFolder) -> None:
    with folder.if_free() as free:
        if not free or not folder.is_unsettled:
            return
        try:
            delivery = Delivery(store, folder)
            name = delivery.check_owner().data.tags.get(tags.NAME)
            with closing(Journal(folder.journal)) as journal:
                died = journal.end_if_open("KILLED")
            delivery.send()
            if died:
                note(f"Run {name} was cut off. It is marked KILLED until it is continued.")
        except RunLost:
            pass  # deleted in MLflow, or taken over elsewhere: no longer ours to write
        folder.mark_settled()


def _database_of(uri: str) -> Path | None:
    """The SQLite file that an address names, or None if it is for MLflow's client to reach."""
    if uri.startswith("sqlite:") and not uri.startswith("sqlite:///"):
        file = uri.removeprefix("sqlite:").lstrip("/")
        raise UserError(
            f"The tracking address {uri} lacks a slash.\n"
            f"Write sqlite:///{file} for a path from this folder, or sqlite:////{file} for one from the root."
        )
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        raise UserError(f"The tracking address {uri} has no scheme. Did you mean http://{uri}?")
    is_file = uri.startswith("sqlite:///")
    literal = _database_at(Path(re.sub("^(sqlite:///|file:)", "", uri)), is_file)
    path = _path_of(uri)
    database = path and _database_at(path, is_file)
    # An existing store whose path holds signs such as % or ? still opens under that literal path.
    if literal != database and os.path.isfile(literal) and not (database and os.path.isfile(database)):
        warn(f"{uri} is taken as the path of {literal}. Move that store away to use it as an address.")
        return literal
    return database


def _path_of(uri: str) -> Path | None:
    if uri.startswith("sqlite:///"):
        if not re.search("[%?]", uri):
            return Path(uri.removeprefix("sqlite:///"))
        from sqlalchemy import make_url

        return Path(make_url(uri).database or "")
    if uri in NAMED_STORES or ("://" in uri and not uri.startswith("file:")):
        return None
    if not urlsplit(uri).scheme:
        return Path(uri)
    try:
        return local_path(uri)
    except import_mlflow().exceptions.MlflowException as error:
        raise UserError(f"{describe(error)}\nFor a folder here, write tracking.uri=file:///PATH.") from None


def _database_at(path: Path, is_file: bool) -> Path:
    path = path.expanduser().resolve()
    return path if is_file or path.suffix in (".db", ".sqlite") else path / "mlflow.db"
