"""One trial of a sweep over a script. It gets a new process, as the script would under Python."""

import functools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.script import Script
from orchestrator.config.user_code import code_root
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import RunFailed, Stopped
from orchestrator.files import link_or_copy, remove_tree, views_folder, workspace
from orchestrator.jobs.scripts.command import UNSEEN_DATA, ScriptFailed, execute_script
from orchestrator.jobs.train import Trial, ended_trial, open_trial
from orchestrator.runs.open_run import OpenRun, started_command
from orchestrator.runs.result import RunResult
from orchestrator.runtime.subprocesses.process import Attempts, Crashed, Oversight, current_parent, run_apart
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.store.checkpoints.folder import FITS, FOLDER
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.session import open_store
from orchestrator.store.tracking.sqlite import SqliteStore
from orchestrator.terminal import count, note
from orchestrator.workloads.script import file_history
from orchestrator.workloads.script.isolation import write_guard
from orchestrator.workloads.script.isolation.folder_view import Access, FolderView
from orchestrator.workloads.script.isolation.private_folder import PrivateFolder, view_of_working_folder
from orchestrator.workloads.script.session import NotTheSameRun, ScriptRun

OUTPUTS = "outputs"  # among the run's files


def run_script_trial(config: Config, overrides: Sequence[str], trial: Trial, prune: Pruner) -> RunResult:
    """Like `train_trial`, with the script from the snapshot that `code_root` has named."""
    view = views_folder() / trial.parent / trial.key
    train = functools.partial(_train, config, overrides, trial.without_events(), view)
    options: dict[str, Any] = {
        "answer": functools.partial(write_guard.answer, otherwise=prune),
        "variables": {"PYTHONHASHSEED": "0"},
        "stands_alone": True,
    }
    try:
        if needs_supervisor(config):
            result: RunResult = supervised(train, trial.stop, **options)
        else:
            oversight = Oversight(lambda: bool(trial.stop and trial.stop.is_set()), **options)
            result = run_apart(train, oversight, Attempts())
    except Crashed:
        raise Stopped from None  # it goes on from its checkpoint
    except NotTheSameRun as difference:
        raise RunFailed(
            f"It cannot go on, because {difference}.\nPut the data back, or pass resume=never."
        ) from None
    remove_tree(view)
    remove_tree(FolderView(view, Path.cwd()).scratch)
    return result


def _train(config: Config, overrides: Sequence[str], trial: Trial, view: Path) -> RunResult:
    parent = current_parent()
    assert parent
    with started_command() as command:
        store = open_store(config.tracking.uri)
        if result := ended_trial(store, trial):
            return result
        with open_trial(command, store, config, overrides, trial, UNSEEN_DATA) as run:
            return execute_privately(ScriptRun(run, parent.ask), view)


def execute_privately(script: ScriptRun, root: Path) -> RunResult:
    """Run the script in a view of the working folder, and keep what it writes with its run.

    The process stays in the view. It must come from `run_apart`, with `write_guard.answer` to answer it.
    """
    parent = current_parent()
    assert parent
    settings = script.run.config.script
    modules = Script(settings).modules()
    view = view_of_working_folder(root, _store_paths(script.run))
    if script.run.earlier and not view.root.exists():
        _forget_checkpoints(script.run)
    view.create()
    home = view.inside(Path(settings.path or "").parent)
    # Real copies, so that a path made from the script's `__file__` stays in the view.
    copies = [_copy_into(view, file, home / relative) for relative, file in modules.items()]
    texts = [file.read_text("utf-8", "replace") for file in modules.values()]
    folder = PrivateFolder(view)
    folder.enter(parent.ask, " ".join([*texts, str([settings.arguments, settings.args, settings.set])]))
    try:
        with code_root(home):
            result = execute_script(script)
    except ScriptFailed:
        folder.raise_if_refused(has_failed=True)
        raise
    folder.raise_if_refused(has_failed=False)
    outputs = [(file, name) for file, name in view.written() if file not in copies]
    outputs_folder = script.run.recorder.files / OUTPUTS
    for file, name in outputs:
        link_or_copy(file, outputs_folder / name)
    if outputs:
        note(f"The script wrote {count(len(outputs), 'file')}, now in {outputs_folder}")
    return result


def _forget_checkpoints(run: OpenRun) -> None:
    """Without the files that it wrote, a continued script could load an original in place of its own."""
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
