"""`rerun` of a script's run. The stored script runs in a private view of the working folder, as a trial does,
so that it finds its data and overwrites nothing."""

import os
import re
import shutil
from collections.abc import Sequence

from orchestrator.checkpoints.folder import FITS
from orchestrator.config.identity import identify
from orchestrator.errors import RunFailed
from orchestrator.files import workspace
from orchestrator.run.rerun import repetition_of
from orchestrator.run.resume import supervised_on
from orchestrator.scripts.command import UNSEEN_DATA, ScriptFailed
from orchestrator.scripts.session import ScriptRun
from orchestrator.scripts.trial import execute_privately
from orchestrator.tracking.artifacts import Artifacts
from orchestrator.tracking.store import RunInfo, Store
from orchestrator.workers.supervisor import needs_supervisor


def rerun_script(store: Store, original: RunInfo, overrides: Sequence[str] = ()) -> str:
    """Returns the new run's id."""
    working_folder, views = os.getcwd(), workspace() / "trials"
    with repetition_of(store, original, overrides) as repetition:
        if needs_supervisor(repetition.config):
            return supervised_on(store, original, rerun_script, overrides)
        with store.errors():
            names = Artifacts(store, original.artifact_uri).names(FITS)
        try:
            with repetition.open(identify(repetition.config, UNSEEN_DATA)) as run:
                # Each call of `fit` takes its choice of XLA from these, and compares its data and its model.
                for name in filter(re.compile(rf"{FITS}/\d+/fit\.json").fullmatch, names):
                    repetition.inherit(name, run)
                script = ScriptRun(run, repetition.pruner(), must_continue=True)
                execute_privately(script, views / run.recorder.id / "0")
        except ScriptFailed as failure:  # its own status could be taken for a verdict
            raise RunFailed(str(failure)) from None
        finally:
            os.chdir(working_folder)
    shutil.rmtree(views / run.recorder.id, ignore_errors=True)
    return run.recorder.id
