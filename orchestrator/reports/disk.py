"""What caches and checkpoints take, and which of it nothing needs."""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.data.cache import cache
from orchestrator.files import UNFINISHED_SUFFIX, read_versioned, remove_unfinished, write_versioned
from orchestrator.reports import trial_folders
from orchestrator.store.checkpoints.file import DamagedCheckpoint, read_checkpoint
from orchestrator.store.checkpoints.folder import FITS, FOLDER, INDEX, INDEX_FORMAT, file_name
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import Query, RunInfo, Store
from orchestrator.terminal import warn

DATA = "data"
CHECKPOINTS = "checkpoints"
OTHER = "other run files"
TRIAL_FOLDERS = "trials' folders"


@dataclass(frozen=True)
class Item:
    """Some files that stay or go together.

    Attributes:
        reason: Why they stay, or why they can go.
        remove: None if they stay. It checks again, under the lock that a run or a build would hold, and
            returns whether it removed them.
    """

    kind: str
    reason: str
    path: Path
    bytes: int
    remove: Callable[[], bool] | None = None


def survey(store: Store, cache_dir: str | None) -> list[Item]:
    """List what the cache and the store's runs hold on disk."""
    runs = list(store.search(Query()))
    unfinished = [run for run in runs if not run.has_ended]
    # A sweep lists the data of all its trials.
    needed = {part for run in unfinished for part in run.tags.get(tags.DATA_FINGERPRINT, "").split(",")}
    items = [_data_item(entry, needed) for entry in cache.entries(cache_dir)]
    downloads = cache.cache_folder(cache_dir) / "downloads"
    items.append(Item(DATA, "downloads, which may not be there again", downloads, _size([downloads])))
    fork_points = defaultdict(set)
    for run in unfinished:
        if tags.FORKED_FROM in run.tags:
            fork_points[run.tags[tags.FORKED_FROM]].add(int(run.tags[tags.FORKED_AT]))
    by_id = {run.id: run for run in runs}
    for path in sorted((store.home / "runs").glob("*/")):
        if path.name in by_id:
            items += _run_items(store, by_id[path.name], fork_points[path.name])
        else:
            items.append(Item(OTHER, "of runs deleted or in another store", path, _size([path])))
    items += [_trial_folder_item(store, folder) for folder in trial_folders.trial_folders(store)]
    return [item for item in items if item.bytes]


def free(items: Iterable[Item]) -> int:
    """Remove the items that can go, and return the bytes freed.

    The next `open_store` takes the removals on to MLflow's artifacts.
    """
    freed = 0
    for item in items:
        if item.remove and item.remove():
            freed += item.bytes
    return freed


def _data_item(entry: cache.Entry, needed: set[str]) -> Item:
    item = partial(Item, DATA, path=entry.folder, bytes=entry.bytes)
    if entry.in_use:
        return item("in use")
    if entry.fingerprint in needed:
        return item("needed by unfinished runs")
    remove = partial(cache.remove, entry)
    if entry.fingerprint:
        return item("prepared, and can be prepared again", remove=remove)
    return item("half prepared", remove=remove)


def _trial_folder_item(store: Store, folder: trial_folders.TrialFolder) -> Item:
    item = partial(Item, TRIAL_FOLDERS, folder.reason, folder.path, trial_folders.size_on_disk(folder.path))
    if folder.is_spare:
        return item(remove=partial(trial_folders.remove, store, folder.path))
    return item()


def _run_items(store: Store, run: RunInfo, fork_points: set[int]) -> list[Item]:
    folder = RunFolder(store, run.id)
    item = partial(Item, path=folder.path)
    checkpoints = _size([folder.files / FOLDER])
    # A script's last model is among the run's own checkpoints. These served to resume it.
    fits = _size(_checkpoints_of_fits(folder))
    records = _size([folder.path]) - checkpoints - fits
    with _if_at_rest(folder, run) as at_rest:
        if not at_rest:
            return [
                item(CHECKPOINTS, "of unfinished runs", bytes=checkpoints + fits),
                item(OTHER, "models, configs and records", bytes=records),
            ]
        spare = _size(_spare_checkpoints(folder, fork_points))
        leftovers = _size(_leftovers(folder))
    remove_fits = partial(_remove_checkpoints_of_fits, store, run)
    remove_spare = partial(_remove_spare_checkpoints, store, run, fork_points)
    remove_leftovers = partial(_remove_leftovers, folder, run)
    return [
        item(CHECKPOINTS, "of the fit calls of ended scripts", bytes=fits, remove=remove_fits),
        item(CHECKPOINTS, "best and last of ended runs", bytes=checkpoints - spare),
        item(CHECKPOINTS, "older ones of ended runs", bytes=spare, remove=remove_spare),
        item(OTHER, "models, configs and records", bytes=records - leftovers),
        item(OTHER, "downloads and half-written files", bytes=leftovers, remove=remove_leftovers),
    ]


@contextlib.contextmanager
def _if_at_rest(folder: RunFolder, run: RunInfo) -> Iterator[bool]:
    """Yield whether the run has ended and is wholly delivered, and keep it from being resumed meanwhile."""
    with folder.if_free() as is_free:
        yield is_free and run.has_ended and not folder.is_pending


def _spare_checkpoints(folder: RunFolder, fork_points: set[int]) -> list[Path]:
    """Return all checkpoints but the best, the last, and those that a fork starts from."""
    try:
        index = read_versioned(folder.files / INDEX, INDEX_FORMAT)
    except (FileNotFoundError, ValueError):
        return []
    kept_steps = {index["best"], index["last"], *fork_points} - {None}
    kept = {folder.files / file_name(step) for step in kept_steps}
    # With one of those missing or damaged, the others are what the run falls back to.
    if not all(path.exists() for path in kept):
        return []
    return sorted(_checkpoints(folder) - kept)


def _checkpoints(folder: RunFolder) -> set[Path]:
    return set((folder.files / FOLDER).glob("step-*.npz"))


def _leftovers(folder: RunFolder) -> list[Path]:
    return [folder.path / "downloads", *folder.files.rglob(f".*{UNFINISHED_SUFFIX}")]


def _remove_spare_checkpoints(store: Store, run: RunInfo, fork_points: set[int]) -> bool:
    folder = RunFolder(store, run.id)
    with _if_at_rest(folder, run) as at_rest:
        # It may have been extended and stopped since the survey.
        now = store.get_run(run.id)
        if not at_rest or not now.has_ended:
            return False
        spare = _spare_checkpoints(folder, fork_points)
        if not spare or not _are_whole(_checkpoints(folder) - set(spare), run):
            return False
        if store.is_ours(now.tags):
            folder.mark_pending()
        index = read_versioned(folder.files / INDEX, INDEX_FORMAT)
        kept = [entry for entry in index["kept"] if folder.files / file_name(entry["step"]) not in spare]
        # Delete the files first: on a full disk, that makes the room to rewrite the index.
        for path in spare:
            path.unlink()
        write_versioned(folder.files / INDEX, INDEX_FORMAT, index | {"kept": kept})
    return True


def _remove_checkpoints_of_fits(store: Store, run: RunInfo) -> bool:
    folder = RunFolder(store, run.id)
    with _if_at_rest(folder, run) as at_rest:
        if not at_rest:
            return False
        if store.is_ours(run.tags):
            folder.mark_pending()
        for checkpoints in _checkpoints_of_fits(folder):
            shutil.rmtree(checkpoints, ignore_errors=True)
    return True


def _checkpoints_of_fits(folder: RunFolder) -> list[Path]:
    """Return the checkpoint folder of each call of `fit`, without the record that `rerun` reads."""
    return list((folder.files / FITS).glob(f"*/{FOLDER}"))


def _are_whole(checkpoints: Iterable[Path], run: RunInfo) -> bool:
    try:
        for path in checkpoints:
            read_checkpoint(path, kinds=())
    except DamagedCheckpoint as damage:
        warn(f"{run.name} keeps its older checkpoints, because {damage}.")
        return False
    return True


def _remove_leftovers(folder: RunFolder, run: RunInfo) -> bool:
    with _if_at_rest(folder, run) as at_rest:
        if at_rest:
            shutil.rmtree(folder.path / "downloads", ignore_errors=True)
            remove_unfinished(folder.path)
        return at_rest


def _size(paths: Sequence[Path]) -> int:
    """Return the bytes in these files and folders. A file with several hard links counts once."""
    sizes = {}
    for file in _files_in(paths):
        with contextlib.suppress(FileNotFoundError):  # a live run replaces its files
            status = os.lstat(file)
            sizes[status.st_ino or file] = status.st_size
    return sum(sizes.values())


def _files_in(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        if path.is_file():
            yield str(path)
        for parent, _, names in os.walk(path):
            yield from (os.path.join(parent, name) for name in names)
