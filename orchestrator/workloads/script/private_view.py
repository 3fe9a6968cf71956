"""Run a trial's or a rerun's program in a view of the working folder, where it overwrites nothing."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.script import Script
from orchestrator.config.user_code import code_root
from orchestrator.files import link_or_copy, remove_tree, views_folder, workspace
from orchestrator.runs.open_run import OpenRun
from orchestrator.runtime.subprocesses.process import current_parent
from orchestrator.store.checkpoints.folder import FITS, FOLDER
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.sqlite import SqliteStore
from orchestrator.terminal import count, note
from orchestrator.workloads.script import file_history
from orchestrator.workloads.script.isolation.folder_view import Access, FolderView
from orchestrator.workloads.script.isolation.private_folder import PrivateFolder, view_of_working_folder

OUTPUTS = "outputs"  # among the run's files


@contextlib.contextmanager
def in_private_view(run: OpenRun, failure: type[Exception]) -> Iterator[None]:
    """Enter the run's view, and afterwards keep what the program has written with the run.

    The process stays in the view. It must come from `run_in_subprocess`, and be answered by
    `write_guard.answer`.

    Args:
        failure: The error of a program that has failed, perhaps for a write that was refused.
    """
    parent = current_parent()
    assert parent
    settings = run.config.script
    modules = Script(settings).modules()
    root = _root(run.tags.get(tags.PARENT, run.recorder.id), run.tags.get(tags.TRIAL, "0"))
    view = view_of_working_folder(root, _store_paths(run))
    if run.earlier and not view.root.exists():
        _forget_checkpoints(run)
    view.create()
    home = view.inside(Path(settings.path or "").parent)
    # Real copies, so that a path made from the script's `__file__` stays in the view.
    copies = [_copy_into(view, file, home / relative) for relative, file in modules.items()]
    texts = [file.read_text("utf-8", "replace") for file in modules.values()]
    folder = PrivateFolder(view)
    folder.enter(parent.ask, " ".join([*texts, str([settings.arguments, settings.args, settings.set])]))
    try:
        with code_root(home):
            yield
    except failure:
        folder.raise_if_refused(has_failed=True)
        raise
    folder.raise_if_refused(has_failed=False)
    outputs = [(file, name) for file, name in view.written() if file not in copies]
    outputs_folder = run.recorder.files / OUTPUTS
    for file, name in outputs:
        link_or_copy(file, outputs_folder / name)
    if outputs:
        note(f"The script wrote {count(len(outputs), 'file')}, now in {outputs_folder}")


def remove_view(owner: str, number: int) -> None:
    """Remove the view of a finished run. `owner` is the id of its sweep, or else its own."""
    root = _root(owner, str(number))
    remove_tree(root)
    remove_tree(FolderView(root, Path.cwd()).scratch)


def _root(owner: str, number: str) -> Path:
    return views_folder() / owner / number


def _forget_checkpoints(run: OpenRun) -> None:
    """Start from the top. Without the files that it wrote, a script could load an original instead."""
    folders = list((run.recorder.files / FITS).glob(f"*/{FOLDER}"))
    for folder in folders:
        shutil.rmtree(folder)
    (run.recorder.files / file_history.FILE).unlink(missing_ok=True)
    if folders:
        note(f"The files that {run.recorder.name} wrote are gone, so it trains again from the start.")


def _copy_into(view: FolderView, file: Path, path: Path) -> Path:
    place = view.make_private(path, Access.OVERWRITE)
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)  # it has the original's mode, which may be read-only
    shutil.copyfile(file, place)
    return place


def _store_paths(run: OpenRun) -> list[Path]:
    """Return the places that a run's records are written to."""
    store = run.store
    paths = [workspace(), store.home]
    if isinstance(store, SqliteStore):
        paths.append(store.database.with_name("mlruns"))
        paths += [Path(f"{store.database}{suffix}") for suffix in ("", "-journal", "-wal", "-shm")]
    if artifacts := Artifacts(store, store.get_run(run.recorder.id).artifact_uri).folder:
        paths.append(artifacts.parent)
    return paths
