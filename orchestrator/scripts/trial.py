"""One trial of a sweep over a script. It gets a new process, as the script would under Python."""

import contextlib
import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.script import Script
from orchestrator.config.user_code import code_root
from orchestrator.errors import RunFailed, Stopped
from orchestrator.files import link_or_copy, workspace
from orchestrator.run.open_run import started_command
from orchestrator.run.result import RunResult
from orchestrator.run.train import Trial, ended_trial, open_trial
from orchestrator.scripts.command import UNSEEN_DATA, execute_script
from orchestrator.scripts.private_folder import PrivateFolder
from orchestrator.scripts.session import NotTheSameRun, ScriptRun
from orchestrator.terminal import count, listed, note, warn
from orchestrator.tracking.session import open_store
from orchestrator.training.callbacks.pruning import Pruner
from orchestrator.workers.process import Attempts, Crashed, Oversight, current_parent, run_apart
from orchestrator.workers.supervisor import needs_supervisor, supervised

OUTPUTS = "outputs"  # among the run's files


def run_script_trial(config: Config, overrides: Sequence[str], trial: Trial, prune: Pruner) -> RunResult:
    """Like `train_trial`, with the script from the snapshot that `code_root` has named."""
    train = functools.partial(_train, config, overrides, trial.without_events())
    options: dict[str, Any] = {"answer": prune, "variables": {"PYTHONHASHSEED": "0"}, "stands_alone": True}
    try:
        if needs_supervisor(config):
            return supervised(train, trial.stop, **options)
        return run_apart(
            train, Oversight(lambda: bool(trial.stop and trial.stop.is_set()), **options), Attempts()
        )
    except Crashed:
        raise Stopped from None  # it goes on from its checkpoint
    except NotTheSameRun as difference:
        raise RunFailed(
            f"It cannot go on, because {difference}.\nPut the data back, or pass resume=never."
        ) from None


def _train(config: Config, overrides: Sequence[str], trial: Trial) -> RunResult:
    parent = current_parent()
    assert parent
    with started_command() as command, contextlib.ExitStack() as stack:
        store = open_store(config.tracking.uri)
        if result := ended_trial(store, trial):
            return result
        run = stack.enter_context(open_trial(command, store, config, overrides, trial, UNSEEN_DATA))
        view = workspace() / "trials" / trial.parent / trial.key
        result = execute_privately(ScriptRun(run, parent.ask), view)
    os.chdir(view.parent)
    shutil.rmtree(view, ignore_errors=True)
    return result


def execute_privately(script: ScriptRun, view: Path) -> RunResult:
    """Run the script in a view of the working folder, and keep what it writes with its run.

    The process stays in the view.
    """
    settings, outputs_folder = script.run.config.script, script.run.recorder.files / OUTPUTS
    modules = Script(settings).modules()
    folder = PrivateFolder(view, view.with_name("claims"))
    home = folder.inside(Path(settings.path or "").parent)
    folder.enter()
    # Real copies, so that a path made from the script's `__file__` stays in the view.
    for relative, file in modules.items():
        folder.own(home / relative)
        (home / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, home / relative)
    with code_root(home):
        result = execute_script(script)
    outputs = [pair for pair in folder.written() if pair[0] not in [home / relative for relative in modules]]
    for file, place in outputs:
        link_or_copy(file, outputs_folder / place)
    if outputs:
        note(f"The script wrote {count(len(outputs), 'file')}, now in {outputs_folder}")
    if changed := [str(file) for file in folder.changed_originals()]:
        warn(
            f"{listed(changed, 3)} changed while this {'trial' if script.run.is_trial else 'script'} ran.\n"
            "If the script writes there, all its runs share it."
        )
    return result
