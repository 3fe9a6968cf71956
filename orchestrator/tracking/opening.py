"""Open a store as every command does: check it, mend it, and settle what dead processes left behind."""

from orchestrator.errors import writing_to
from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.database import mend_locations
from orchestrator.tracking.delivery import Delivery, RunLost
from orchestrator.tracking.journal import Journal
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
    for marker in sorted(store.unsettled.glob("*")):
        _settle(store, RunFolder(store, marker.name))
    return store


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
        except Exception as error:  # another run's trouble must not stop this command
            warn(f"run {folder.run_id} has records that MLflow did not take yet: {describe(error)}")
            return
        folder.mark_settled()
