"""`rerun` of a script's run. The stored script runs in a private view of the working folder, as a trial does,
so that it finds its data and overwrites nothing."""

import functools
import re
from collections.abc import Callable, Sequence

from orchestrator.config.identity import identify
from orchestrator.errors import RunFailed, Stopped
from orchestrator.files import remove_tree, views_folder
from orchestrator.jobs.rerun import repetition_of
from orchestrator.jobs.scripts.command import UNSEEN_DATA, ScriptFailed
from orchestrator.jobs.scripts.trial import execute_privately
from orchestrator.runtime.signals.stop import Stop
from orchestrator.runtime.subprocesses.process import Attempts, Crashed, Oversight, require_posix, run_apart
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.store.checkpoints.folder import FITS
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.session import open_store
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.script.isolation import write_guard
from orchestrator.workloads.script.session import ScriptRun


def rerun_script(store: Store, original: RunInfo, overrides: Sequence[str] = ()) -> str:
    """Run the script in a new process, whose writes this one keeps private. Returns the new run's id."""
    require_posix("A rerun of a script")
    rerun = functools.partial(_rerun, store.uri, original.id, overrides)
    with repetition_of(store, original, overrides) as repetition:
        has_workers = needs_supervisor(repetition.config)
    if has_workers:
        run_id: str = supervised(rerun, answer=write_guard.answer)
    else:
        run_id = _run_once(rerun)
    remove_tree(views_folder() / run_id)
    return run_id


def _run_once(rerun: Callable[[], str]) -> str:
    with Stop() as stop, stop.deferred():
        try:
            return run_apart(rerun, Oversight(lambda: stop.requested, write_guard.answer), Attempts())
        except Stopped as saved:
            # The script's process got another signal than this one did.
            raise Stopped(saved.message, stop.signal_number or saved.exit_status - 128) from None
        except Crashed:
            stop.raise_if_requested()
            raise RunFailed(
                "The script's process was killed.\nThe same command continues the rerun."
            ) from None


def _rerun(uri: str, original_id: str, overrides: Sequence[str]) -> str:
    store = open_store(uri)
    original = store.get_run(original_id)
    with repetition_of(store, original, overrides) as repetition:
        with store.errors():
            names = Artifacts(store, original.artifact_uri).names(FITS)
        try:
            with repetition.open(identify(repetition.config, UNSEEN_DATA)) as run:
                # Each call of `fit` takes its choice of XLA from these, and compares its data and its model.
                for name in filter(re.compile(rf"{FITS}/\d+/fit\.json").fullmatch, names):
                    repetition.inherit(name, run)
                script = ScriptRun(run, repetition.pruner(), must_continue=True)
                execute_privately(script, views_folder() / run.recorder.id / "0")
        except ScriptFailed as failure:  # its own status could be taken for a verdict
            raise RunFailed(str(failure)) from None
    return run.recorder.id
