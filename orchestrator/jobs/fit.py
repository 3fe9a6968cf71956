"""`orchestrator.fit`: one call of `fit` as a run of its own, for notebooks and programs."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.compose import compose
from orchestrator.config.script import FIT_CALL
from orchestrator.errors import UserError
from orchestrator.jobs.run import run
from orchestrator.jobs.spec import JobSpec, as_words
from orchestrator.runs.result import mark_reported
from orchestrator.terminal import note
from orchestrator.workloads.script.session import NotTheSameRun, current_run
from orchestrator.workloads.script.single_fit import SingleFit


def fit(model: Any, *arguments: Any, overrides: Sequence[str] | str = (), **named: Any) -> Any:
    """Call `model.fit`, tracked and quicker. After an interruption, the same call continues where it was.

    Args:
        model: A compiled Keras model.
        *arguments, **named: Those of `model.fit`.
        overrides: Settings as for the command `run`, such as `["name=churn", "checkpoint.every_seconds=60"]`.

    Returns:
        Keras's `History`. Its attribute `run` has what `orchestrator.train` returns.

    Raises:
        UserError: For a bad setting, or where an unfinished run differs and the data cannot be read twice.
    """
    words = as_words(overrides)
    if current_run():
        if words:
            raise UserError(
                "This script has a run already.\nGive the overrides to the command instead of to fit."
            )
        return model.fit(*arguments, **named)
    spec = JobSpec(compose([f"script.path={FIT_CALL}", "name=fit", *words]), overrides=words)
    call = SingleFit(model, arguments, named)
    while True:
        try:
            model.history.run = mark_reported(run(spec, workload=call), spec.tracking_uri)
            return call.history
        except NotTheSameRun as difference:
            if call.has_used_up_data:
                raise UserError(
                    f"This call was not trained, because {difference}.\n"
                    "Finding that out has used some of its data. Make the data anew, and call fit again."
                ) from None
            note(f"Starting anew: {difference}.")
