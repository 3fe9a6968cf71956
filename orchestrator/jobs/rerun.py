"""`rerun`: train a stored run again from its own config, code and numerics, as a new run that links to it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.config.identity import LENGTH_KEYS
from orchestrator.config.schema import Config
from orchestrator.engine.cadence import Segment
from orchestrator.errors import RunFailed, UserError
from orchestrator.inference.fold_runs import has_folds
from orchestrator.inference.model_files import CODE
from orchestrator.jobs.resume import NOT_INHERITED, changed_settings, listed_changes, stored_configs
from orchestrator.jobs.run import run as run_job
from orchestrator.jobs.spec import JobOrigin, JobSpec, Schedule, using_code
from orchestrator.jobs.verdict import Verdict, last_logged_step, learned_names
from orchestrator.runs.legs import earlier_segments
from orchestrator.runs.open_run import stored_numerics
from orchestrator.runs.provenance import command_for
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.store.checkpoints.folder import file_name
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.features import Feature
from orchestrator.workloads.registry import workload_of


def repeat(store: Store, original: RunInfo, overrides: Sequence[str] = ()) -> Verdict:
    """Train a run again, to its end or until it diverges, and record how the two compare."""
    try:
        result = run_job(rerun_spec(store, original, overrides))
    except RunFailed as failure:  # a script's own status could be taken for a verdict
        raise RunFailed(str(failure)) from None
    verdict = Verdict.of(store, original, result.id)
    verdict.record(store)
    return verdict


def rerun_spec(store: Store, original: RunInfo, overrides: Sequence[str]) -> JobSpec:
    code = _stored_code(store, original)
    with using_code(code):
        before, config = stored_configs(store, original, [*NOT_INHERITED, *overrides], None)
        changes = changed_settings(before, config)
    if before.trainer.log_every != config.trainer.log_every:  # the curves would have other steps
        changes["trainer.log_every"] = (before.trainer.log_every, config.trainer.log_every)
    if changes:
        raise UserError(
            f"These changes would make it another run than {original.name}: {listed_changes(changes)}.\n"
            "A rerun takes only paths, devices and names. Train a new run for the rest."
        )
    config = replace(config, trainer=replace(config.trainer, max_minutes=None))
    recorded = stored_numerics(store, original)
    # More threads than cores are slower, and give the recorded bits.
    if recorded and recorded.threads > usable_cores() and not config.device.threads:
        config = replace(config, device=replace(config.device, threads=recorded.threads))
    return JobSpec(
        config,
        JobOrigin.RERUN,
        schedule=_schedule_of(store, original, config),
        source=original.id,
        overrides=["rerun", original.id, *overrides],
        code=code,
        store_uri=store.uri,
    )


def original_of(store: Store, rerun: RunInfo) -> tuple[RunInfo, list[str]]:
    """Return the run that this one repeats, and the overrides that it was started with.

    For a fold it is their parent, so that no verdict on one fold passes for all.
    """
    original = store.get_run(rerun.tags[tags.RERUN_OF])
    if tags.PARENT in original.tags and has_folds(parent := store.get_run(original.tags[tags.PARENT])):
        original = parent
    return original, json.loads(rerun.tags[tags.OVERRIDES])[2:]


def require_repeatable(store: Store, run: RunInfo) -> None:
    """Raise `UserError` where the record lacks what a true rerun would need."""
    support = workload_of(run).support
    support.require(Feature.RERUN, run.name)
    if run.tags.get(tags.STOPPED_EARLY) == "time":
        support.require(Feature.TIMED_RERUN, run.name)
    if tags.SETTINGS_HASH not in run.tags:
        raise UserError(f"{run.name} was not trained by orchestrator, so it has no stored config.")
    if not run.has_ended:
        resume = command_for(store, "resume", run.id[:12])
        raise UserError(f"{run.name} has not finished, so there is no end to compare with.\nFirst: {resume}")
    if not (learned_names(run) or run.tags.get(tags.WEIGHTS_SHA256) or tags.DIVERGED in run.tags):
        raise UserError(f"{run.name} has neither weights nor curves, so there is nothing to compare with.")
    has_new_length = any(tags.CHANGED_PREFIX + key in run.tags for key in LENGTH_KEYS)
    if has_new_length and tags.LEGS not in run.tags and any(json.loads(run.tags.get(tags.RESUMED_AT, "[]"))):
        raise UserError(
            f"{run.name} was given another length by an earlier release, which did not record where.\n"
            "To repeat it, type its first command again, and then each `resume`."
        )
    if tags.FORKED_FROM in run.tags:
        parent = store.get_run(run.tags[tags.FORKED_FROM])
        step = int(run.tags[tags.FORKED_AT])
        try:
            fetch(store, parent, file_name(step))
        except FileNotFoundError:
            raise UserError(
                f"{run.name} is a fork of {parent.name}, which no longer has its checkpoint of step {step}."
            ) from None


def _schedule_of(store: Store, run: RunInfo, config: Config) -> Schedule:
    """Return the segments that the run went through, with the end that a clock or a sweep gave it."""
    stopped_by = run.tags.get(tags.STOPPED_EARLY)
    last = Segment()
    if stopped_by == "time":
        last = Segment(int(run.tags[tags.STEPS]), stopped_by=stopped_by)
    elif stopped_by == "pruning":
        last = Segment(last_logged_step(store, run), stopped_by=stopped_by)
    segments = [*earlier_segments(run.tags), last]
    if config.search.kind != "pbt":
        return segments
    # A population replaces a member once it has paused, where a search prunes a trial as it reports.
    return [replace(each, pauses=True) if each.stopped_by == "pruning" else each for each in segments]


def _stored_code(store: Store, run: RunInfo) -> Path | None:
    try:
        return fetch(store, run, CODE)
    except FileNotFoundError:
        if workload_of(run).owns_process:
            raise UserError(
                f"The stored copy of {run.script} is gone from the files of {run.name}."
            ) from None
        return None
