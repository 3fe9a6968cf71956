"""`run SCRIPT.py`: open the script's run, execute the script in this process, and record how it ended."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

from orchestrator.analysis.findings import write_diagnosis
from orchestrator.analysis.script import diagnose_script
from orchestrator.config.identity import identify
from orchestrator.config.schema import Config
from orchestrator.config.script import Script
from orchestrator.engine.progress import Progress
from orchestrator.errors import RunFailed, Stopped
from orchestrator.jobs.resume import resumed_config, stored_code_if_absent, supervised_on
from orchestrator.jobs.scripts.opening import open_script_run
from orchestrator.redaction import redact
from orchestrator.runs.open_run import OpenRun, open_run, started_command
from orchestrator.runs.provenance import command_for, identity_tags
from orchestrator.runs.result import RunResult
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.session import open_store
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note, warn
from orchestrator.workloads.script import patches
from orchestrator.workloads.script.arguments import passing_settings
from orchestrator.workloads.script.divergence import diverged_at
from orchestrator.workloads.script.session import NotTheSameRun, Pruned, ScriptRun

# A script reads its own data, which is compared at each call of `fit` instead.
UNSEEN_DATA, _OTHER_DATA = "script", "script, with other data or another model"


class ScriptFailed(RunFailed):
    """The command ends with the script's own status."""

    def __init__(self, name: str, exit_status: int) -> None:
        super().__init__(f"{name} ended with status {exit_status}.")
        self.exit_status = exit_status


def run_script(
    config: Config, overrides: Sequence[str], before_continuing: Callable[[], None] = lambda: None
) -> RunResult:
    """Continue the unfinished run of this script, code and settings, or else start a new one.

    Args:
        before_continuing: Is called before the script runs in this process for an unfinished run.

    Raises:
        NotTheSameRun: The unfinished run turned out to differ. It is set aside, so start again.
        ScriptFailed: The script ended with another status than 0.
    """
    if needs_supervisor(config):
        return supervised(functools.partial(run_script, config, overrides))
    with started_command() as command:
        store, identity = open_store(config.tracking.uri), identify(config, UNSEEN_DATA)
        with open_script_run(command, store, config, identity, overrides) as run:
            if run.earlier:
                before_continuing()
            return execute_script(ScriptRun(run))


def resume_script(store: Store, earlier: RunInfo, overrides: Sequence[str]) -> RunResult:
    """Run the script again with its stored settings, even if its code, data or model have changed."""
    with started_command() as command, stored_code_if_absent(store, earlier):
        config, _ = resumed_config(store, earlier, overrides)
        if needs_supervisor(config):
            return supervised_on(store, earlier, resume_script, overrides)
        if earlier.has_ended:
            note(f"Run {earlier.name} has finished.")
            return RunResult.from_record(earlier.id, earlier.name, earlier.metrics, earlier.tags)
        with open_run(command, store, config, identity_tags(identify(config, UNSEEN_DATA)), earlier) as run:
            return execute_script(ScriptRun(run, must_continue=True))


def execute_script(script: ScriptRun) -> RunResult:
    run, stop = script.run, script.run.cadence.stop
    with run.checking():
        source = Script(run.config.script)
    with set_aside_if_different(run):
        if difference := script.files.difference_at_start():
            script.differs(difference)
    run.recorder.log_params(
        {f"script.set.{name}": value for name, value in redact(source.constants()).items()}
    )
    if not run.is_trial:
        again = "again, to continue" if run.earlier else "as"
        where = f"on {run.device.description}, with seed={run.config.seed}"
        note(f"Running {source.path} {again} {run.recorder.name}, {where}.")
    code = compile(source.syntax_tree(), source.file.absolute(), "exec", dont_inherit=True)
    command_line, ledger = source.command_line(), run.cadence.ledger
    patches.install(script)
    script.seeds.apply()
    with (
        script.active(),
        set_aside_if_different(run),
        script.failed_writes.ending_script(),
        passing_settings(script, source, code) as arguments,
        script.files.watching(),
    ):
        phase = lambda: ledger.current if script.is_in_fit and ledger.current != "startup" else None  # noqa: E731
        outcome = diagnose_script(source.file, command_line, code, phase, ended_by=Pruned)
        if not (script.fits or outcome.exit_status) and "tensorflow" in sys.modules:
            script.device.note_allocations(sys.modules["tensorflow"])
    write_diagnosis(run.recorder.files, outcome.diagnosis)
    if outcome.stopped_by:
        raise Stopped(signal_number=outcome.stopped_by)
    if stop.forget_interrupt():
        script.not_exact("the script caught a Ctrl-C and went on")
    stop.raise_if_requested()  # whatever the script made of another signal, its results are not whole
    for finding in outcome.diagnosis.findings:
        warn(finding.message)
    if outcome.exit_status:
        raise ScriptFailed(str(source.path), outcome.exit_status)
    arguments.require_parsed()
    if not script.fits:
        note(
            f"{source.path} did not call fit, so it is tracked, but after a kill it would start from the top."
        )
    return finish(script)


@contextlib.contextmanager
def set_aside_if_different(run: OpenRun) -> Iterator[None]:
    """Leave the run as it was for `resume`, but no longer for the same command."""
    try:
        yield
    except NotTheSameRun as difference:
        run.recorder.set_tags({tags.DATA_FINGERPRINT: _OTHER_DATA})
        run.recorder.status_on_error = "KILLED"
        named = NotTheSameRun(f"{difference} since the unfinished run {run.recorder.name}")
        named.resume_command = command_for(run.store, "resume", run.recorder.id[:12])
        raise named from None


def finish(script: ScriptRun) -> RunResult:
    run, weights = script.run, None
    if script.fits and not script.has_noted_continuation:
        run.note_continuation(script.step, ", after its last call of fit")
    if script.trained:
        from orchestrator.workloads.script.final_model import store_final_model

        with run.cadence.ledger.phase("saving"):
            weights = store_final_model(run, script.trained, script.step)
    progress = Progress(step=script.step, stopped_by="pruning" if script.is_pruned else None)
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
