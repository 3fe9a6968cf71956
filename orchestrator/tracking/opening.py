"""Open a store as every command does: check it, mend it, and settle what dead processes left behind."""

from orchestrator.compat.mlflow import is_outage
from orchestrator.errors import writing_to
from orchestrator.terminal import count, note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import Artifacts, stamps
from orchestrator.tracking.database import mend_locations
from orchestrator.tracking.delivery import Delivery, RunLost
from orchestrator.tracking.journal import Journal
from orchestrator.tracking.listing import RunInfo
from orchestrator.tracking.recorder import is_ours
from orchestrator.tracking.run_folder import RunFolder
from orchestrator.tracking.store import Store, describe


def open_store(uri: str | None = None, create: bool = True) -> Store:
    """With `create=False`, a local store that is absent stays so, and `exists` is false."""
    store = Store(uri)
    store.check()
    if not store.exists:
        if not create:
            return store
        with writing_to(store.database, "Work in a folder that you can write to, or pass tracking.uri=..."):
            store.create()
    if store.database:
        mend_locations(store.database)
    settle_runs(store)
    return store


def settle_runs(store: Store) -> None:
    """Deliver what the runs that no process holds have left, and mark those that died as KILLED."""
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
    if not (is_ours(store, run) and folder.journal.exists()):
        return
    with store.errors():
        missing = stamps(folder.files).keys() - Artifacts(store, run.artifact_uri).names()
    if missing:
        note(f"Putting back {count(len(missing), 'file')} of {run.name} that MLflow lacks.")
        folder.mark_unsettled()
        settle_runs(store)


def _settle(store: Store, folder: RunFolder) -> None:
    """If no process holds the run, deliver what is left, and mark it KILLED unless it had ended."""
    with folder.if_free() as free:
        if not free or not folder.is_unsettled:
            return
        try:
            delivery = Delivery(store, folder)
            name = delivery.check_owner().data.tags.get(tags.NAME)
            with Journal(folder.journal) as journal:
                died = journal.end_if_open("KILLED")
            delivery.send()
            if died:
                note(f"Run {name} was cut off. It is marked KILLED until it is continued.")
        except RunLost:
            pass  # deleted in MLflow, or taken over elsewhere: no longer ours to write
        folder.mark_settled()
