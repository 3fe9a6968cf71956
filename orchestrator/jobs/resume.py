"""The jobs of `resume` and `fork`, which go on from a stored run under its stored config."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.analysis.divergence import DIVERGENCE_FILE, read_divergence
from orchestrator.config.compose import override_stored
from orchestrator.config.identity import LENGTH_KEYS, differences, essential_values
from orchestrator.config.overrides import key_of
from orchestrator.config.schema import Config, from_dict
from orchestrator.config.search_path import ConfigDir
from orchestrator.errors import UserError
from orchestrator.inference.fold_runs import has_folds
from orchestrator.inference.model_files import CODE, CONFIG
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.spec import JobOrigin, JobSpec, using_code
from orchestrator.redaction import HASHED_SECRET, redact
from orchestrator.runs import stored_config
from orchestrator.runs.hidden_values import with_secrets
from orchestrator.runs.provenance import after_divergence, command_for, fork_command
from orchestrator.store import migrations
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch, fetch_required
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note
from orchestrator.workloads.features import FOLDS, Feature, Support
from orchestrator.workloads.registry import workload_of

NOT_INHERITED = ("run_name=null", "notes=null", "resume=auto")
_OF_FOLDS = Support(FOLDS, frozenset({Feature.RESUME}))

Changes = dict[str, tuple[Any, Any]]


def support_of(run: RunInfo) -> Support:
    if has_folds(run):
        return _OF_FOLDS
    return workload_of(run).support


def resume_spec(
    store: Store, run: RunInfo, overrides: Sequence[str] = (), config_dir: ConfigDir = None
) -> tuple[JobSpec, bool]:
    """Return the job that continues or extends the run, and whether it has anything to do.

    Raises:
        UserError: The overrides would make it another run, or it cannot go on.
    """
    if any(key_of(text) in LENGTH_KEYS for text in overrides):  # before the keys themselves are checked
        workload_of(run).support.require(Feature.NEW_LENGTH, run.name)
    code = _code_to_use(store, run)
    with using_code(code):
        before, config = stored_configs(store, run, overrides, config_dir)
        changed = changed_settings(before, config)
    words = list(overrides)
    if has_folds(run):  # each fold records a whole command
        words = [*json.loads(run.tags[tags.OVERRIDES]), *words]
    elif config_dir:
        words += ["--config-dir", str(config_dir)]
    _refuse_another_run(store, run, config, changed, words)
    spec = JobSpec(config, JobOrigin.RESUME, source=run.id, overrides=words, code=code, store_uri=store.uri)
    return spec, _has_work_left(store, run, config, changed)


def fork_spec(
    store: Store, run: RunInfo, overrides: Sequence[str], checkpoint: str, config_dir: ConfigDir = None
) -> JobSpec:
    code = _code_to_use(store, run)
    with using_code(code):
        _, config = stored_configs(
            store, run, [*NOT_INHERITED, "trainer.history=null", *overrides], config_dir
        )
    if trains_all_folds(config):
        support_of(run).require(Feature.FORK_INTO_FOLDS, run.name)
    step = load_choice(functools.partial(fetch, store, run), checkpoint, kinds=()).step
    note(f"Forking {run.name} from its checkpoint of step {step}.")
    words = ["fork", run.id, "--checkpoint", str(step), *overrides]
    return JobSpec(
        config,
        JobOrigin.FORK,
        source=run.id,
        source_step=step,
        overrides=words,
        code=code,
        store_uri=store.uri,
    )


def changed_settings(before: Config, config: Config) -> Changes:
    """Return the changed settings that are part of the run's identity, as `{key: (old, new)}`."""
    changed = differences(redact(essential_values(before)), redact(essential_values(config)))
    # A secret that a script had in its code or from the environment may now come from the command line.
    return {key: values for key, values in changed.items() if values != (None, HASHED_SECRET)}


def listed_changes(changes: Changes) -> str:
    return ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in changes.items())


def stored_configs(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir
) -> tuple[Config, Config]:
    """Return the run's config as it is stored, and with the overrides."""
    stored = migrations.run_config(stored_config.read_config(fetch_required(store, run, CONFIG)), run.tags)
    config = override_stored(stored, overrides, config_dir)
    stored, config = with_secrets(store, run, stored, config, config_dir)
    if config.tracking.uri:
        config = dataclasses.replace(config, tracking=dataclasses.replace(config.tracking, uri=store.uri))
    return from_dict(stored), config


def code_that_is_absent(store: Store, run: RunInfo) -> Path | None:
    """Return the run's copy of the user's modules, if the working folder does not have them."""
    try:
        folder = fetch(store, run, CODE)
    except FileNotFoundError:
        return None
    if workload_of(run).has_code_here(run, folder):
        return None
    return folder


def _code_to_use(store: Store, run: RunInfo) -> Path | None:
    folder = code_that_is_absent(store, run)
    if folder:
        note(f"The modules of {run.name} are not in this folder, so its stored copy of them is used.")
    return folder


def _refuse_another_run(
    store: Store, run: RunInfo, config: Config, changed: Changes, words: Sequence[str]
) -> None:
    support = support_of(run)
    if refused := {key: values for key, values in changed.items() if key not in LENGTH_KEYS}:
        fix = f"Run the {support.subject.removeprefix('a ')} anew with them."
        if Feature.FORK in support.features:
            fix = f"To go on from its checkpoint as a new run: {fork_command(store, run, config, words)}"
        raise UserError(f"These changes would make {run.name} another run: {listed_changes(refused)}.\n{fix}")
    if changed:
        support.require(Feature.NEW_LENGTH, run.name)


def _has_work_left(store: Store, run: RunInfo, config: Config, changed: Changes) -> bool:
    support = support_of(run)
    # A script that has diverged has still run to its end.
    if tags.DIVERGED in run.tags and Feature.FORK in support.features:
        raise UserError(
            f"Run {run.name} diverged at step {run.tags[tags.DIVERGED]}, and would do so again.\n"
            f"{_advice_on_divergence(store, run, config)}"
        )
    was_cut_short = run.tags.get(tags.STOPPED_EARLY) == "time"
    if was_cut_short or not run.has_ended:
        support.require(Feature.RESUME, run.name)
    if not run.has_ended:
        return True
    if was_cut_short:
        support.require(Feature.MORE_TIME, run.name)
    elif not changed:
        message = f"Run {run.name} has finished."
        if Feature.NEW_LENGTH in support.features:
            message += " To extend it, add trainer.epochs=N."
        note(message)
        return False
    _require_time_left(store, run, config)
    if changed and all((now or math.inf) < (old or math.inf) for old, now in changed.values()):
        listed = ", ".join(f"{key}={old}" for key, (old, _) in changed.items())
        raise UserError(f"Run {run.name} has finished with {listed}, and can only be made longer.")
    return True


def _advice_on_divergence(store: Store, run: RunInfo, config: Config) -> str:
    with contextlib.suppress(FileNotFoundError):
        if not read_divergence(fetch(store, run, DIVERGENCE_FILE)).may_be_the_rate:
            return f"For its cause, and what to do: {command_for(store, 'diagnose', run.id[:12])}"
    return after_divergence(store, run.id, config)


def _require_time_left(store: Store, run: RunInfo, config: Config) -> None:
    minutes = config.trainer.max_minutes
    spent = run.metrics.get("time/total_s", 0) / 60
    if minutes and minutes <= spent:
        more = command_for(store, "resume", run.id[:12], f"trainer.max_minutes={math.ceil(2 * spent)}")
        raise UserError(
            f"Run {run.name} has taken {spent:.3g} minutes of its trainer.max_minutes={minutes:g}.\n"
            f"To give it more: {more}"
        )
