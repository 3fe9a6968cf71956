"""Which stored run a command continues, and what to say when there is only a similar one."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.config.identity import Identity, lengthened
from orchestrator.config.schema import Config
from orchestrator.config.script import FIT_CALL
from orchestrator.config.seed import typed_seed
from orchestrator.errors import RunFailed
from orchestrator.runs.earlier_runs import runs_with_settings
from orchestrator.runs.open_run import Command, OpenRun, open_run
from orchestrator.runs.provenance import command_for, identity_tags
from orchestrator.runs.result import RunResult
from orchestrator.runtime.subprocesses.process import restarted_run
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import is_in_experiment
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.session import store_at
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note


@contextlib.contextmanager
def open_matching_run(
    command: Command, store: Store, config: Config, identity: Identity, run_tags: Mapping[str, Any]
) -> Iterator[OpenRun]:
    """Open the unfinished run of this identity, or else a new one with `run_tags`."""
    may_continue = config.resume != "never"
    overrides = json.loads(run_tags[tags.OVERRIDES])
    with contextlib.ExitStack() as stack:
        # Until the run exists and is locked, the same command in another process has to wait here.
        with store.lock(f"start-{identity.settings[:16]}") if may_continue else contextlib.nullcontext():
            earlier = None
            if run_id := restarted_run():
                earlier = _restarted(store, run_id, identity)
            elif may_continue:
                candidates = runs_with_settings(store, config, fork_origin(run_tags))
                earlier = unfinished_run(store, candidates, identity, config.name, overrides)
            run = stack.enter_context(open_run(command, store, config, run_tags, earlier))
        RunFolder(store, run.recorder.id).mark_unreported()
        yield run


def fork_origin(run_tags: Mapping[str, Any]) -> str | None:
    """Return the checkpoint that a fork starts from, which is part of its identity."""
    if tags.FORKED_FROM not in run_tags:
        return None
    return f"{run_tags[tags.FORKED_FROM]} {run_tags[tags.FORKED_AT]}"


def can_continue(store: Store, run: RunInfo) -> bool:
    """A command that was killed before it gave its result is unfinished, even if its run is FINISHED."""
    is_cut_off = tags.DIVERGED not in run.tags and RunFolder(store, run.id).is_unreported
    return (is_cut_off or not run.has_ended) and store.is_ours(run.tags)


def mark_reported(result: RunResult, tracking_uri: str | None) -> RunResult:
    """Call as the user gets the result. From then on, the same command starts a new run."""
    RunFolder(store_at(tracking_uri), result.id).mark_reported()
    return result


def _restarted(store: Store, run_id: str, identity: Identity) -> RunInfo:
    run = store.get_run(run_id)
    if run.tags[tags.DATA_FINGERPRINT] != identity.data:
        raise RunFailed(f"The data has changed while {run.name} trained, so it cannot go on.")
    return run


def is_seeded_alike(run: RunInfo, overrides: Sequence[str]) -> bool:
    """Whether these overrides seed a script as the run's did. For a script, no seed is not `seed=0`."""
    return not run.script or typed_seed(json.loads(run.tags[tags.OVERRIDES])) == typed_seed(overrides)


def unfinished_run(
    store: Store,
    same_settings: Sequence[RunInfo],
    identity: Identity,
    experiment: str,
    overrides: Sequence[str] = (),
) -> RunInfo | None:
    """The run to continue. If there is none, one line names the newest that resembles it.

    Args:
        experiment: The run must be in it, since MLflow cannot move a run to another.
    """
    alike = [run for run in same_settings if not run.tags.keys() & {tags.PARENT, tags.RERUN_OF}]
    alike = [run for run in alike if is_seeded_alike(run, overrides)]
    elsewhere = None
    for run in alike:
        is_same = identity_tags(identity).items() <= run.tags.items()
        if is_same and can_continue(store, run):
            if is_in_experiment(store, run, experiment):
                return run
            elsewhere = elsewhere or run
    if elsewhere:
        command = command_for(store, "resume", elsewhere.id[:12])
        note(
            f"Starting anew: the unfinished run {elsewhere.name} is in another experiment. "
            f"To go on with that: {command}"
        )
    elif remark := next(filter(None, (_remark(store, run, identity) for run in alike)), None):
        note(f"Starting anew: {remark}")
    return None


def _remark(store: Store, run: RunInfo, identity: Identity) -> str | None:
    parts = {"data": (tags.DATA_FINGERPRINT, identity.data), "code": (tags.CODE_HASH, identity.code)}
    parts["pretrained model"] = (tags.PRESET_HASH, identity.preset)
    changed = " and the ".join(part for part, (tag, value) in parts.items() if run.tags.get(tag, "") != value)
    is_as_long = run.tags[tags.LENGTH] == identity.length
    # A name that the user chose may be about to go to the new run too.
    reference = run.name if run.params.get("run_name") == "None" else run.id[:12]
    if tags.DIVERGED in run.tags or "train/learning_rate" not in run.metrics:
        return None
    if run.script:  # only the script itself can tell whether its data is the same
        command = command_for(store, "resume", reference)
        is_edited = changed == "code" and not run.has_ended and run.script != FIT_CALL
        return (
            f"the code changed since the unfinished run {run.name}. To go on with that: {command}"
            if is_edited
            else None
        )
    if changed:
        would_continue = is_as_long and not run.has_ended
        return f"the {changed} changed since the unfinished run {run.name}." if would_continue else None
    if is_as_long and run.has_ended:
        command = command_for(store, "evaluate", reference)
        return f"the same run has finished as {run.name}. To use it: {command}"
    if is_as_long:
        command = command_for(store, "resume", reference)
        return f"{run.name} is the same run, but from another folder. To take it over: {command}"
    if longer := lengthened(run.tags[tags.LENGTH], identity.length):
        overrides = (f"{key}={json.dumps(value)}" for key, value in longer.items())
        command = command_for(store, "resume", reference, *overrides)
        return f"{run.name} is the same run, but shorter. To extend it instead: {command}"
    return None
