"""What caches and checkpoints take, and which of it nothing needs."""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.checkpoints.file import DamagedCheckpoint, read_checkpoint
from orchestrator.checkpoints.folder import FITS, FOLDER, INDEX, INDEX_FORMAT, file_name
from orchestrator.data.store import cache
from orchestrator.files import UNFINISHED_SUFFIX, read_versioned, remove_unfinished, write_versioned
from orchestrator.reports import trial_folders
from orchestrator.terminal import warn
from orchestrator.tracking import tags
from orchestrator.tracking.run_folder import RunFolder
from orchestrator.tracking.store import Query, RunInfo, Store

DATA, CHECKPOINTS, OTHER = "data", "checkpoints", "other run files"
TRIAL_FOLDERS = "trials' folders"


@dataclass(frozen=True)
class Item:
    kind: str
    # Why it stays, or why it can go.
    reason: str
    path: Path
    bytes: int
    # Looks again, under the lock that a run or a build would hold, and returns whether it removed the item.
    remove: Callable[[], bool] | None = None


def survey(store: Store, cache_dir: str | None) -> list[Item]:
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
    """Returns the bytes freed. The next `open_store` takes the removals on to MLflow's artifacts."""
    return sum(item.bytes for item in items if item.remove and item.remove())


def _data_item(entry: cache.Entry, needed: set[str]) -> Item:
    item = partial(Item, DATA, path=entry.folder, bytes=entry.bytes)
    if entry.in_use:
        return item("in use")
    if entry.fingerprint in needed:
        return item("needed by unfinished runs")
    reason = "prepared, and can be prepared again" if entry.fingerprint else "half prepared"
    return item(reason, remove=partial(cache.remove, entry))


def _trial_folder_item(store: Store, folder: trial_folders.TrialFolder) -> Item:
    item = partial(Item, TRIAL_FOLDERS, folder.reason, folder.path, trial_folders.size_on_disk(folder.path))
    if folder.is_spare:
        return item(remove=partial(trial_folders.remove, store, folder.path))
    return item()


def _run_items(store: Store, run: RunInfo, fork_points: set[int]) -> Iterator[Item]:
    folder = RunFolder(store, run.id)
    checkpoints = _size([folder.files / FOLDER])
    with _if_at_rest(store, run) as at_rest:
        spare = _size(_spare_checkpoints(folder, fork_points)) if at_rest else 0
        leftovers = _size(_leftovers(folder)) if at_rest else 0
    item = partial(Item, path=folder.path)
    # A script's last model is among the run's own checkpoints. These served to resume it.
    fits = _size(_checkpoints_of_fits(folder))
    if at_rest:
        yield item(
            CHECKPOINTS,
            "of the fit calls of ended scripts",
            bytes=fits,
            remove=partial(_drop_fits, store, run),
        )
    else:
        checkpoints, fits = checkpoints + fits, 0
    kept = "best and last of ended runs" if at_rest else "of unfinished runs"
    yield item(CHECKPOINTS, kept, bytes=checkpoints - spare)
    thin = partial(_thin, store, run, fork_points)
    yield item(CHECKPOINTS, "older ones of ended runs", bytes=spare, remove=thin)
    yield item(
        OTHER, "models, configs and records", bytes=_size([folder.path]) - checkpoints - leftovers - fits
    )
    yield item(OTHER, "downloads and half-written files", bytes=leftovers, remove=partial(_tidy, store, run))


@contextlib.contextmanager
def _if_at_rest(store: Store, run: RunInfo) -> Iterator[bool]:
    """Yields whether the run has ended and is wholly delivered, and keeps it from being resumed meanwhile."""
    folder = RunFolder(store, run.id)
    with folder.if_free() as is_free:
        yield is_free and run.has_ended and not folder.is_unsettled


def _spare_checkpoints(folder: RunFolder, fork_points: set[int]) -> list[Path]:
    """Not the best, nor the last, which extends the run, nor one that a fork starts from."""
    try:
        index = read_versioned(folder.files / INDEX, INDEX_FORMAT)
    except (FileNotFoundError, ValueError):
        return []
    kept = {folder.files / file_name(step) for step in {index["best"], index["last"], *fork_points} - {None}}
    # With one of those missing or damaged, the others are what the run falls back to.
    if not all(path.exists() for path in kept):
        return []
    return sorted(set((folder.files / FOLDER).glob("step-*.npz")) - kept)


def _leftovers(folder: RunFolder) -> list[Path]:
    return [folder.path / "downloads", *folder.files.rglob(f".*{UNFINISHED_SUFFIX}")]


def _thin(store: Store, run: RunInfo, fork_points: set[int]) -> bool:
    folder = RunFolder(store, run.id)
    with _if_at_rest(store, run) as at_rest:
        # It may have been extended and stopped since the survey.
        now = store.get_run(run.id)
        spare = _spare_checkpoints(folder, fork_points) if at_rest and now.has_ended else []
        if not spare or not _are_whole(set((folder.files / FOLDER).glob("step-*.npz")) - set(spare), run):
            return False
        if store.is_ours(now.tags):
            folder.mark_unsettled()
        index = read_versioned(folder.files / INDEX, INDEX_FORMAT)
        kept = [entry for entry in index["kept"] if folder.files / file_name(entry["step"]) not in spare]
        # Delete the files first: on a full disk, that makes the room to rewrite the index.
        for path in spare:
            path.unlink()
        write_versioned(folder.files / INDEX, INDEX_FORMAT, index | {"kept": kept})
    return True


def _drop_fits(store: Store, run: RunInfo) -> bool:
    folder = RunFolder(store, run.id)
    with _if_at_rest(store, run) as at_rest:
        if at_rest and store.is_ours(run.tags):
            folder.mark_unsettled()
        for checkpoints in _checkpoints_of_fits(folder) if at_rest else ():
            shutil.rmtree(checkpoints, ignore_errors=True)
        return at_rest


def _checkpoints_of_fits(folder: RunFolder) -> list[Path]:
    """The record beside each stays, since `rerun` reads it."""
    return list((folder.files / FITS).glob(f"*/{FOLDER}"))


def _are_whole(checkpoints: Iterable[Path], run: RunInfo) -> bool:
    try:
        for path in checkpoints:
            read_checkpoint(path, kinds=())
    except DamagedCheckpoint as damage:
        warn(f"{run.name} keeps its older checkpoints, because {damage}.")
        return False
    return True


def _tidy(store: Store, run: RunInfo) -> bool:
    folder = RunFolder(store, run.id)
    with _if_at_rest(store, run) as at_rest:
        if at_rest:
            shutil.rmtree(folder.path / "downloads", ignore_errors=True)
            remove_unfinished(folder.path)
        return at_rest


def _size(paths: Sequence[Path]) -> int:
    """A file with several names counts once."""
    sizes = {}
    for path in paths:
        below = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
        for file in [str(path)] if path.is_file() else below:
            with contextlib.suppress(FileNotFoundError):  # a live run replaces its files
                status = os.lstat(file)
                sizes[status.st_ino or file] = status.st_size
    return sum(sizes.values())
