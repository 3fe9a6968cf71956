"""The private folders that scripts' trials and reruns have left, and which of them a resume still needs."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.files import remove_tree, views_folder
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import Query, RunInfo, Store


@dataclass(frozen=True)
class TrialFolder:
    """One folder that a trial or a rerun has left.

    Attributes:
        reason: Why it stays, or why it can go.
    """

    path: Path
    reason: str
    is_spare: bool


def trial_folders(store: Store) -> Iterator[TrialFolder]:
    for group in sorted(views_folder().glob("*/")):
        owner = _run_or_none(store, group.name)
        with _if_free(store, owner) as is_free:
            folders = [_judge(store, owner, is_free, path) for path in sorted(group.iterdir())]
        yield from folders


def remove(store: Store, path: Path) -> bool:
    """Remove a folder if it is still spare, and return whether it is gone. Its run cannot start meanwhile."""
    owner = _run_or_none(store, path.parent.name)
    with _if_free(store, owner) as is_free:
        if not _judge(store, owner, is_free, path).is_spare:
            return False
        remove_tree(path)
        with contextlib.suppress(OSError):  # it may hold other trials' folders
            path.parent.rmdir()
    return not path.exists()


def size_on_disk(folder: Path) -> int:
    """Return the bytes that removing a folder frees. Links and folders count, since there may be millions."""
    total = 0
    with contextlib.suppress(FileNotFoundError):
        total = folder.lstat().st_size
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(FileNotFoundError):  # a live trial replaces its files
                status = os.lstat(os.path.join(parent, name))
                total += max(status.st_size, getattr(status, "st_blocks", 0) * 512)
    return total


def _judge(store: Store, owner: RunInfo | None, is_free: bool, path: Path) -> TrialFolder:
    if owner is None:
        return TrialFolder(path, "of runs in another store", is_spare=False)
    if not is_free:
        return TrialFolder(path, "in use", is_spare=False)
    if not list(store.search(Query(id_prefix=owner.id))):
        return TrialFolder(path, "of deleted sweeps and reruns", is_spare=True)
    if not path.name.isdecimal():
        return TrialFolder(path, "locks and half-made files", is_spare=True)
    if not owner.is_sweep:
        if owner.status in ("FINISHED", "FAILED"):
            return TrialFolder(path, "of ended and failed reruns", is_spare=True)
        return TrialFolder(path, f"needed to continue the rerun {owner.name}", is_spare=False)
    trials = runs_tagged(store, {tags.PARENT: owner.id, tags.TRIAL: path.name})
    if not trials or trials[0].has_ended:
        return TrialFolder(path, "of ended trials", is_spare=True)
    if trials[0].status == "FAILED":
        return TrialFolder(path, "of failed trials; a retry then trains from the start", is_spare=True)
    if owner.has_ended:
        return TrialFolder(path, "left by ended sweeps; a resume then trains from the start", is_spare=True)
    return TrialFolder(path, f"needed to continue the sweep {owner.name}", is_spare=False)


def _run_or_none(store: Store, run_id: str) -> RunInfo | None:
    if not store.exists:
        return None
    try:
        return store.get_run(run_id)
    except UserError:
        return None


def _if_free(store: Store, owner: RunInfo | None) -> contextlib.AbstractContextManager[bool]:
    if owner is None or not store.is_ours(owner.tags):
        return contextlib.nullcontext(False)
    return RunFolder(store, owner.id).if_free()
