"""Which stored run a job continues, and what to say when there is only a similar one."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from orchestrator.config.identity import Identity, identify, lengthened, modules_of
from orchestrator.config.seed import typed_seed
from orchestrator.errors import RunFailed, Stopped
from orchestrator.jobs.spec import JobOrigin, JobSpec
from orchestrator.runs.earlier_runs import runs_with_settings, with_current_code_hash
from orchestrator.runs.provenance import (
    HASHED_PARTS,
    command_for,
    how_to_continue,
    identity_tags,
    origin_tags,
)
from orchestrator.runs.result import RunResult, can_continue
from orchestrator.runtime.subprocesses.process import current_parent, restarted_run
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import is_in_experiment, runs_tagged
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import weights_source
from orchestrator.workloads.features import Feature
from orchestrator.workloads.registry import workload_of

Opened = TypeVar("Opened")
Opening = Callable[[RunInfo | None], contextlib.AbstractContextManager[Opened]]

_REPEATED_TAGS = (tags.FORKED_FROM, tags.FORKED_AT, tags.INITIALISED_FROM)


@contextlib.contextmanager
def find_or_create(
    store: Store, lock: str | None, find: Callable[[], RunInfo | None], opening: Opening[Opened]
) -> Iterator[Opened]:
    """Open the run that `find` gives. If it gives none, `opening` creates one.

    Until the run exists and has its own lock, the same command in another process waits at `lock`.
    """
    with contextlib.ExitStack() as stack:
        with store.lock(lock) if lock else contextlib.nullcontext():
            opened = stack.enter_context(opening(find()))
        yield opened


def open_job(
    store: Store, spec: JobSpec, run_tags: Mapping[str, Any], opening: Opening[Opened]
) -> contextlib.AbstractContextManager[Opened]:
    """Open the job's unfinished run, or else a new one with these `first_tags`."""
    lock = None
    if spec.origin is JobOrigin.RERUN:
        lock = f"rerun-{run_tags[tags.RERUN_OF][:16]}"
    elif _is_matched_by_settings(spec) and spec.config.resume == "auto":
        lock = f"start-{run_tags[tags.SETTINGS_HASH][:16]}"
    return find_or_create(store, lock, lambda: _earlier_run(store, spec, run_tags), opening)


@contextlib.contextmanager
def explaining_stops(
    store: Store, spec: JobSpec, recorder: Recorder, run_tags: Mapping[str, Any]
) -> Iterator[None]:
    """Have the same command continue the run until its result is reported, and say so after a signal."""
    if _is_matched_by_settings(spec):
        RunFolder(store, recorder.id).mark_unreported()
    try:
        yield
    except Stopped as stop:
        can_repeat = spec.config.resume == "auto" and tags.FORKED_FROM not in run_tags  # `last` has changed
        advice = how_to_continue(store, recorder.id[:12], can_repeat)
        if Feature.RESUME not in workload_of(spec.config).support.features:
            advice = "To continue, make the same call again."
        stop.message = f"Stopped {recorder.name}.\n{advice}"
        raise


def first_tags(store: Store, spec: JobSpec, identity: Identity, source: RunInfo | None) -> dict[str, Any]:
    """Return the tags that the job's run is created with, and found by."""
    found: dict[str, Any] = identity_tags(identity)
    if spec.origin is JobOrigin.RESUME:
        return found
    found |= origin_tags(spec.overrides)
    if spec.parent:
        found |= spec.trial_tags
    if spec.origin is JobOrigin.FORK:
        found |= {tags.FORKED_FROM: spec.source, tags.FORKED_AT: str(spec.source_step)}
    elif source and spec.origin is JobOrigin.RERUN:
        found |= {name: source.tags[name] for name in _REPEATED_TAGS if name in source.tags}
        found[tags.RERUN_OF] = source.id
        (rehashed,) = with_current_code_hash([source], modules_of(spec.config))
        if rehashed.tags[tags.CODE_HASH] == identity.code:
            found[tags.CODE_HASH] = source.tags[tags.CODE_HASH]  # or the verdict would blame the code
    elif isinstance(weights := weights_source(spec.config, store), RunInfo):
        found[tags.INITIALISED_FROM] = weights.id  # now, since the new run would itself be `last`
    return found


def ended_trial(store: Store, spec: JobSpec) -> RunResult | None:
    """Return the result of a group's run that has finished before.

    Raises:
        RunFailed: It has diverged.
    """
    earlier = started_trial(store, spec)
    if not earlier or not earlier.has_ended:
        return None
    if tags.DIVERGED in earlier.tags:
        raise RunFailed(earlier.tags.get(tags.ERROR, "The run diverged."))
    return RunResult.of(earlier)


def source_of(store: Store, spec: JobSpec) -> RunInfo | None:
    if not spec.source:
        return None
    return store.get_run(spec.source)


def started_trial(store: Store, spec: JobSpec) -> RunInfo | None:
    if not spec.parent:
        return None
    return next(iter(runs_tagged(store, spec.trial_tags)), None)


def continuable_runs(store: Store, spec: JobSpec) -> list[RunInfo]:
    """Return the job's group or source, or else the unfinished runs that it may continue with any data."""
    if not _is_matched_by_settings(spec):
        return [store.get_run(spec.parent or spec.source or "")]
    supervisor = current_parent()
    if supervisor and supervisor.run_id:  # `restarted_run` would use the id up before the run is opened
        return [store.get_run(supervisor.run_id)]
    if spec.config.resume == "never":
        return []
    length = identify(spec.config, "").length
    return [
        run
        for run in runs_with_settings(store, spec.config, spec.fork_point)
        if run.tags[tags.LENGTH] == length and tags.PARENT not in run.tags and can_continue(store, run)
    ]


def is_seeded_alike(run: RunInfo, overrides: Sequence[str]) -> bool:
    """Return whether these overrides seed a run as its own did. Where one is drawn, no seed is not 0."""
    if not workload_of(run).draws_seed:
        return True
    return typed_seed(json.loads(run.tags[tags.OVERRIDES])) == typed_seed(overrides)


def _is_matched_by_settings(spec: JobSpec) -> bool:
    return spec.origin in (JobOrigin.NEW, JobOrigin.FORK) and not spec.parent


def _earlier_run(store: Store, spec: JobSpec, wanted: Mapping[str, Any]) -> RunInfo | None:
    if spec.parent:
        return started_trial(store, spec)
    if spec.origin is JobOrigin.RESUME:
        return source_of(store, spec)
    if run_id := restarted_run():
        run = store.get_run(run_id)
        if run.tags[tags.DATA_FINGERPRINT] != wanted[tags.DATA_FINGERPRINT]:
            raise RunFailed(f"The data has changed while {run.name} trained, so it cannot go on.")
        return run
    if spec.config.resume == "never":
        return None
    if spec.origin is JobOrigin.RERUN:
        return _unfinished_rerun(store, wanted)
    return _unfinished_run(store, spec, wanted)


def _unfinished_rerun(store: Store, wanted: Mapping[str, Any]) -> RunInfo | None:
    same = {name: wanted[name] for name in (tags.RERUN_OF, tags.OVERRIDES, tags.DATA_FINGERPRINT)}
    for run in runs_tagged(store, same):
        # One that failed may have done so for its data, which a script's run cannot tell beforehand.
        if run.is_unfinished_rerun and run.status != "FAILED" and store.is_ours(run.tags):
            return run
    return None


def _unfinished_run(store: Store, spec: JobSpec, wanted: Mapping[str, Any]) -> RunInfo | None:
    """Return the run to continue. If there is none, one line names the newest that resembles it."""
    alike = [
        run
        for run in runs_with_settings(store, spec.config, spec.fork_point)
        if not run.tags.keys() & {tags.PARENT, tags.RERUN_OF} and is_seeded_alike(run, spec.overrides)
    ]
    compared = wanted.keys() & {tags.LENGTH, *HASHED_PARTS}
    same = [run for run in alike if all(run.tags.get(name) == wanted[name] for name in compared)]
    same = [run for run in same if can_continue(store, run)]
    for run in same:
        if is_in_experiment(store, run, spec.config.name):  # MLflow cannot move a run to another
            return run
    if same:
        command = command_for(store, "resume", same[0].id[:12])
        note(
            f"Starting anew: the unfinished run {same[0].name} is in another experiment. "
            f"To go on with that: {command}"
        )
    elif remark := next(filter(None, (_remark(store, run, wanted) for run in alike)), None):
        note(f"Starting anew: {remark}")
    return None


def _remark(store: Store, run: RunInfo, wanted: Mapping[str, Any]) -> str | None:
    if tags.DIVERGED in run.tags or "train/learning_rate" not in run.metrics:
        return None
    changed = " and the ".join(
        part for tag, part in HASHED_PARTS.items() if run.tags.get(tag) != wanted.get(tag)
    )
    # A name that the user chose may be about to go to the new run too.
    reference = run.name if run.params.get("run_name") == "None" else run.id[:12]
    resume = command_for(store, "resume", reference)
    workload = workload_of(run)
    if workload.reads_own_data:  # only the program itself can tell whether its data is the same
        if changed == "code" and not run.has_ended and Feature.RESUME in workload.support.features:
            return f"the code changed since the unfinished run {run.name}. To go on with that: {resume}"
        return None
    is_as_long = run.tags[tags.LENGTH] == wanted[tags.LENGTH]
    if changed and is_as_long and not run.has_ended:
        return f"the {changed} changed since the unfinished run {run.name}."
    if changed:
        return None
    if is_as_long and run.has_ended:
        command = command_for(store, "evaluate", reference)
        return f"the same run has finished as {run.name}. To use it: {command}"
    if is_as_long:
        return f"{run.name} is the same run, but from another folder. To take it over: {resume}"
    if longer := lengthened(run.tags[tags.LENGTH], wanted[tags.LENGTH]):
        overrides = (f"{key}={json.dumps(value)}" for key, value in longer.items())
        command = command_for(store, "resume", reference, *overrides)
        return f"{run.name} is the same run, but shorter. To extend it instead: {command}"
    return None
