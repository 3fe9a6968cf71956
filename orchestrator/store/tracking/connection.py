"""From an address to an open store: choose its form, check it, and deliver what dead processes left."""

import os
from contextlib import closing

from orchestrator.compat.mlflow import is_outage
from orchestrator.mounts import abilities
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.address import database_of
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
    """Return the unopened store at an address, or else at MLFLOW_TRACKING_URI, or else in this folder."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    database = database_of(uri)
    if not database:
        return ServerStore(uri)
    if abilities(database.parent).is_drive:
        return DriveStore(database)
    return SqliteStore(database)


def open_store(uri: str | None = None, create: bool = True) -> Store:
    """Open a store, or raise UserError. With `create=False`, a local store that is absent stays so."""
    store = store_at(uri)
    store.recover()
    store.check()
    if create or store.exists:
        store.prepare()
        deliver_pending_runs(store)
    return store


def open_store_for_training(uri: str | None) -> Store:
    """Open a store for a command that has slow imports ahead of its first write."""
    store = open_store(uri, create=False)
    if not store.exists:
        store.prepare_meanwhile()
    return store


def deliver_pending_runs(store: Store) -> None:
    """For each run that no process is writing, deliver its unsent records. Mark it KILLED if it died."""
    for marker in sorted(store.pending_folder.glob("*")):
        try:
            _deliver(store, RunFolder(store, marker.name))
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
        folder.mark_pending()
        deliver_pending_runs(store)
        with folder.if_free() as is_free, store.errors():
            if is_free and run.status == "FINISHED":
                delivery.send_model()


def _deliver(store: Store, folder: RunFolder) -> None:
    with folder.if_free() as free:
        if not free or not folder.is_pending:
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
        folder.mark_delivered()
