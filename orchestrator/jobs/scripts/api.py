"""`orchestrator.fit`: one call of `fit` as a run of its own, for notebooks and programs."""

import dataclasses
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.config.script import FIT_CALL
from orchestrator.errors import UserError
from orchestrator.jobs.scripts.command import UNSEEN_DATA, finish, set_aside_if_different
from orchestrator.jobs.scripts.opening import open_script_run
from orchestrator.runs.matching import mark_reported
from orchestrator.runs.open_run import started_command
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.store.tracking.session import open_store
from orchestrator.terminal import note
from orchestrator.workloads.script.patches import replace_fit
from orchestrator.workloads.script.seeds import hashed
from orchestrator.workloads.script.session import NotTheSameRun, ScriptRun, current_run


def fit(model: Any, *arguments: Any, overrides: Sequence[str] | str = (), **named: Any) -> Any:
    """`model.fit`, tracked and quicker. After an interruption, the same call continues where it was.

    Args:
        model: A compiled Keras model.
        *arguments, **named: Those of `model.fit`.
        overrides: Settings as for the command `run`, such as `["name=churn", "checkpoint.every_seconds=60"]`.

    Returns:
        Keras's `History`. Its attribute `run` has what `orchestrator.train` returns.

    Raises:
        UserError: For a bad setting, or where an unfinished run differs and the data cannot be read twice.
    """
    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    if current_run():
        if words:
            raise UserError(
                "This script has a run already.\nGive the overrides to the command instead of to fit."
            )
        return model.fit(*arguments, **named)
    config = compose([f"script.path={FIT_CALL}", "name=fit", *words])
    if config.device.workers > 1:
        raise UserError(
            "device.workers needs a process that can be started again, which a call of fit has not.\n"
            "Put the call in a script: python -m orchestrator run device.workers=2 SCRIPT.py"
        )
    import_tensorflow()
    replace_fit(sys.modules["keras"])
    # Enough to keep a notebook's different models apart. The data and the step are compared later.
    outline = type(model).__name__, [type(layer).__name__ for layer in model.layers], named.get("epochs")
    identity = dataclasses.replace(identify(config, UNSEEN_DATA), code=str(hashed(outline)))
    with started_command() as command:
        store = open_store(config.tracking.uri)
        while True:
            try:
                with open_script_run(command, store, config, identity, words) as run:
                    script = ScriptRun(run, is_seeded=False)
                    with run.checking():
                        note(f"Training {run.recorder.name}.")
                    with script.active(), set_aside_if_different(run):
                        history = model.fit(*arguments, **named)
                    model.history.run = finish(script)
                mark_reported(model.history.run, store.uri)
                return history
            except NotTheSameRun as difference:
                data = [*arguments, *named.values()]
                if script.has_read_again or any(isinstance(each, Iterator) for each in data):
                    raise UserError(
                        f"This call was not trained, because {difference}.\n"
                        "Finding that out has used some of its data. Make the data anew, and call fit again."
                    ) from None
                note(f"Starting anew: {difference}.")
