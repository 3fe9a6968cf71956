"""A user's script as a workload: execute it in this process, and record how it ended."""

import contextlib
import re
import sys
from collections.abc import Iterator

from orchestrator.analysis.findings import write_diagnosis
from orchestrator.analysis.script import diagnose_script
from orchestrator.config.identity import Identity, identify
from orchestrator.config.script import Script
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.engine.progress import Progress
from orchestrator.errors import RunFailed, Stopped, UserError
from orchestrator.redaction import redact
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.provenance import command_for
from orchestrator.runs.result import RunResult
from orchestrator.store.checkpoints.folder import FITS
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.terminal import note, warn
from orchestrator.workloads.base import UNSEEN_DATA, Workload, WorkloadSetup
from orchestrator.workloads.features import SCRIPT, Feature, Support
from orchestrator.workloads.script.arguments import passing_settings
from orchestrator.workloads.script.divergence import diverged_at
from orchestrator.workloads.script.patches import script_patches
from orchestrator.workloads.script.session import EndedEarly, NotTheSameRun, ScriptRun

_OTHER_DATA = "script, with other data or another model"
_FIT_RECORD = re.compile(rf"{FITS}/\d+/fit\.json")


class ScriptFailed(RunFailed):
    """The command ends with the script's own status."""

    def __init__(self, name: str, exit_status: int) -> None:
        super().__init__(f"{name} ended with status {exit_status}.")
        self.exit_status = exit_status


class ScriptWorkload(Workload):
    """A script reads its own data, which is therefore compared at each call of `fit`."""

    support = Support(
        SCRIPT,
        frozenset(
            {
                Feature.RESUME,
                Feature.RUN_TIME,
                Feature.MORE_TIME,
                Feature.RERUN,
                Feature.WORKERS,
                Feature.SWEEP,
                Feature.DIAGNOSE,
            }
        ),
    )
    owns_process = True

    @staticmethod
    def handles(program: str | None) -> bool:
        return bool(program)

    def prepare(self, setup: WorkloadSetup) -> Identity:
        source = Script(setup.config.script)
        if not source.is_python:
            raise UserError(f"{source.path} is no kind of program that can be run.\nName a Python script.")
        self._setup = setup
        return identify(setup.config, UNSEEN_DATA)

    def adopt(self, run: OpenRun) -> OpenRun:
        source = self._setup.source
        if source and source.id != run.recorder.id:
            with run.store.errors():
                names = Artifacts(run.store, source.artifact_uri).names(FITS)
            # Each call of `fit` takes its choice of XLA from these, and compares its data and its model.
            for name in filter(_FIT_RECORD.fullmatch, names):
                run.inherit(source, name)
        return run

    def train(self, run: OpenRun, prune: Pruner | None) -> None:
        """Execute the script. A run that was named goes on even if its code, data or model have changed.

        Raises:
            NotTheSameRun: The unfinished run turned out to differ. It is set aside, so start again.
            ScriptFailed: The script ended with another status than 0.
        """
        self._script = ScriptRun(run, prune, must_continue=self._setup.source is not None)
        with contextlib.ExitStack() as patches:
            with self._working_folder(run):
                execute_script(self._script, patches)
            self._patches = patches.pop_all()

    def store_model(self) -> RunResult:
        with self._patches:  # the model is traced under the script's seed
            return finish(self._script)

    def _working_folder(self, run: OpenRun) -> contextlib.AbstractContextManager[None]:
        if not self._setup.is_private:
            return contextlib.nullcontext()
        from orchestrator.workloads.script.private_view import in_private_view

        return in_private_view(run, failure=ScriptFailed)


def execute_script(script: ScriptRun, patches: contextlib.ExitStack) -> None:
    """Execute the script with its libraries patched. They stay so until `patches` is closed."""
    run = script.run
    with run.checking():
        source = Script(run.config.script)
    with set_aside_if_different(run):
        if difference := script.files.difference_at_start():
            script.differs(difference)
    constants = redact(source.constants())
    run.recorder.log_params({f"script.set.{name}": value for name, value in constants.items()})
    if not run.is_trial:
        again = "again, to continue" if run.earlier else "as"
        where = f"on {run.device.description}, with seed={run.config.seed}"
        note(f"Running {source.path} {again} {run.recorder.name}, {where}.")
    code = compile(source.syntax_tree(), source.file.absolute(), "exec", dont_inherit=True)
    command_line = source.command_line()

    def phase_in_fit() -> str | None:
        phase = run.cadence.ledger.current
        return phase if script.is_in_fit and phase != "startup" else None

    patches.enter_context(script_patches(script))
    with (
        script.active(),
        set_aside_if_different(run),
        script.failed_writes.ending_script(),
        passing_settings(script, source, code) as arguments,
        script.files.watching(),
    ):
        outcome = diagnose_script(source.file, command_line, code, phase_in_fit, ended_by=EndedEarly)
        if not (script.fits or outcome.exit_status) and "tensorflow" in sys.modules:
            script.device.note_allocations(sys.modules["tensorflow"])
    write_diagnosis(run.recorder.files, outcome.diagnosis)
    if outcome.stopped_by:
        raise Stopped(signal_number=outcome.stopped_by)
    if run.cadence.stop.forget_interrupt():
        script.not_exact("the script caught a Ctrl-C and went on")
    # Whatever the script made of another signal, its results are not whole.
    run.cadence.stop.raise_if_requested()
    for finding in outcome.diagnosis.findings:
        warn(finding.message)
    if outcome.exit_status:
        raise ScriptFailed(str(source.path), outcome.exit_status)
    arguments.require_parsed()
    if not script.fits:
        note(
            f"{source.path} did not call fit, so it is tracked, but after a kill it would start from the top."
        )


@contextlib.contextmanager
def set_aside_if_different(run: OpenRun) -> Iterator[None]:
    """Leave a run that turns out to differ as it was for `resume`, but no longer for the same command."""
    try:
        yield
    except NotTheSameRun as difference:
        run.recorder.set_tags({tags.DATA_FINGERPRINT: _OTHER_DATA})
        run.recorder.status_on_error = "KILLED"
        cause = f"{difference} since the unfinished run {run.recorder.name}"
        if run.is_trial:
            raise RunFailed(
                f"It cannot go on, because {cause}.\nPut the data back, or pass resume=never."
            ) from None
        named = NotTheSameRun(cause)
        named.resume_command = command_for(run.store, "resume", run.recorder.id[:12])
        raise named from None


def finish(script: ScriptRun) -> RunResult:
    run = script.run
    if script.fits and not script.has_noted_continuation:
        run.note_continuation(script.step, ", after its last call of fit")
    weights = None
    if script.trained:
        from orchestrator.workloads.script.final_model import store_final_model

        with run.cadence.ledger.phase("saving"):
            weights = store_final_model(run, script.trained, script.step)
    run.describe()  # only now is it known whether there is a model to use
    progress = Progress(step=script.step, stopped_by=script.stopped_by)
    ending = script.score_tags() | {tags.WEIGHTS_SHA256: weights or ""}
    step = diverged_at(script)
    if step is None:
        return run.finish(progress, ending)
    # A good score from before that step is not the score of the model that is left.
    result = run.finish(progress, ending | {tags.DIVERGED: step, tags.BEST_SCORE: None, tags.BEST_STEP: None})
    if run.is_trial:
        raise RunFailed(f"The script diverged: its results stopped being finite by step {step}.")
    warn(f"{run.recorder.name} diverged by step {step}, so it has no score.")
    return result
