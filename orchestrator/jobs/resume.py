"""`resume` and `fork`: go on from a stored run, under its stored config."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.analysis.divergence import DIVERGENCE_FILE, read_divergence
from orchestrator.config.compose import override_stored
from orchestrator.config.identity import LENGTH_KEYS, differences, essential_values, identify
from orchestrator.config.schema import Config, from_dict
from orchestrator.config.search_path import ConfigDir
from orchestrator.config.user_code import code_root, user_module
from orchestrator.errors import UserError
from orchestrator.inference.fold_runs import has_folds, refuse_folds
from orchestrator.inference.model_files import CONFIG
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.train import prepare_like, start_or_continue, train_open_run
from orchestrator.redaction import HASHED_SECRET, redact
from orchestrator.runs import stored_config
from orchestrator.runs.hidden_values import with_secrets
from orchestrator.runs.next_commands import fork_words
from orchestrator.runs.open_run import keep_kernels, open_run, started_command
from orchestrator.runs.provenance import (
    CODE,
    after_divergence,
    command_for,
    identity_tags,
    origin_tags,
)
from orchestrator.runs.result import RunResult
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.store import migrations
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch, fetch_required
from orchestrator.store.tracking.session import open_store
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

Outcome = TypeVar("Outcome")


def resume(
    store: Store, run: RunInfo, overrides: Sequence[str] = (), config_dir: ConfigDir = None
) -> RunResult:
    with started_command() as command, stored_code_if_absent(store, run):
        config, changed = resumed_config(store, run, overrides, config_dir)
        if needs_supervisor(config):
            return supervised_on(store, run, resume, overrides, config_dir)
        as_fork = command_for(store, *fork_words(run, config, overrides, config_dir))
        if tags.DIVERGED in run.tags:
            raise UserError(
                f"Run {run.name} diverged at step {run.tags[tags.DIVERGED]}, and would do so again.\n"
                f"{_advice_on_divergence(store, run, config)}"
            )
        was_cut_short = run.tags.get(tags.STOPPED_EARLY) == "time"
        if run.has_ended and (changed or was_cut_short):
            _require_time_left(store, run, config)
        if run.has_ended and not changed and not was_cut_short:
            note(f"Run {run.name} has finished. To extend it, add trainer.epochs=N.")
            return RunResult.from_record(run.id, run.name, run.metrics, run.tags)
        if (
            run.has_ended
            and changed
            and all((now or math.inf) < (old or math.inf) for old, now in changed.values())
        ):
            listed = ", ".join(f"{key}={old}" for key, (old, _) in changed.items())
            raise UserError(f"Run {run.name} has finished with {listed}, and can only be made longer.")
        keep_kernels(store, run)
        dataset = prepare_like(run, config, store)
        identity = identify(config, dataset.fingerprint)
        if identity.data != run.tags[tags.DATA_FINGERPRINT]:
            raise UserError(
                f"The data has changed since {run.name} was trained on it.\n"
                f"Pass data.path=... for the old data, or go on with the new as another run: {as_fork}"
            )
        with open_run(command, store, config, identity_tags(identity), run) as reopened:
            return train_open_run(reopened, dataset)


def _advice_on_divergence(store: Store, run: RunInfo, config: Config) -> str:
    with contextlib.suppress(FileNotFoundError):
        if not read_divergence(fetch(store, run, DIVERGENCE_FILE)).may_be_the_rate:
            return f"For its cause, and what to do: {command_for(store, 'diagnose', run.id[:12])}"
    return after_divergence(store, run.id, config)


def _require_time_left(store: Store, run: RunInfo, config: Config) -> None:
    minutes, spent = config.trainer.max_minutes, run.metrics.get("time/total_s", 0) / 60
    if minutes and minutes <= spent:
        more = command_for(store, "resume", run.id[:12], f"trainer.max_minutes={math.ceil(2 * spent)}")
        raise UserError(
            f"Run {run.name} has taken {spent:.3g} minutes of its trainer.max_minutes={minutes:g}.\n"
            f"To give it more: {more}"
        )


def fork(
    store: Store,
    run: RunInfo,
    overrides: Sequence[str] = (),
    checkpoint: str = "last",
    config_dir: ConfigDir = None,
) -> RunResult:
    refuse_folds(run, "checkpoint")
    if run.script:
        raise UserError(
            f"{run.name} is the run of a script, which has no config to change.\nRun {run.script} again."
        )
    with started_command() as command, stored_code_if_absent(store, run):
        not_inherited = ["run_name=null", "notes=null", "resume=auto", "trainer.history=null"]
        _, config = stored_configs(store, run, [*not_inherited, *overrides], config_dir)
        if needs_supervisor(config):
            return supervised_on(store, run, fork, overrides, checkpoint, config_dir)
        if trains_all_folds(config):
            raise UserError(
                f"{run.name} has trained on the rows that the folds would validate on.\n"
                "Train a new run with data.folds."
            )
        step = load_choice(functools.partial(fetch, store, run), checkpoint, kinds=()).step
        note(f"Forking {run.name} from its checkpoint of step {step}.")
        link = {tags.FORKED_FROM: run.id, tags.FORKED_AT: str(step)}
        arguments = ["fork", run.id, "--checkpoint", str(step), *overrides]
        origin = origin_tags(arguments)
        return start_or_continue(command, store, config, origin | link, fork_of=run)


def supervised_on(store: Store, run: RunInfo, command: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """`command(store, run, *arguments)` in a chief's process, with the run as it is at each start."""
    return supervised(functools.partial(_on_stored_run, store.uri, run.id, command, arguments))


def _on_stored_run(uri: str, run_id: str, command: Callable[..., Outcome], arguments: tuple) -> Outcome:
    store = open_store(uri)
    return command(store, store.get_run(run_id), *arguments)


def resumed_config(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None
) -> tuple[Config, dict[str, tuple[Any, Any]]]:
    """The run's config with the overrides, and the limits that they change. Other changes are refused."""
    before, config = stored_configs(store, run, overrides, config_dir)
    changed = changed_settings(before, config)
    if refused := {key: values for key, values in changed.items() if key not in LENGTH_KEYS}:
        listed = ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in refused.items())
        as_fork = command_for(store, *fork_words(run, config, overrides, config_dir))
        fix = (
            f"Run the {'script' if run.script else 'folds'} anew with them."
            if run.script or has_folds(run)
            else f"To go on from its checkpoint as a new run: {as_fork}"
        )
        raise UserError(f"These changes would make {run.name} another run: {listed}.\n{fix}")
    return config, changed


def changed_settings(before: Config, config: Config) -> dict[str, tuple[Any, Any]]:
    """Of those that make a run what it is."""
    changed = differences(*(redact(essential_values(each)) for each in (before, config)))
    # A secret that a script had in its code or from the environment may now come from the command line.
    return {key: values for key, values in changed.items() if values != (None, HASHED_SECRET)}


def stored_configs(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir
) -> tuple[Config, Config]:
    """The run's config as it is stored, and with the overrides."""
    stored = migrations.run_config(stored_config.read_config(fetch_required(store, run, CONFIG)), run.tags)
    config = override_stored(stored, overrides, config_dir)
    stored, config = with_secrets(store, run, stored, config, config_dir)
    tracking = dataclasses.replace(config.tracking, uri=config.tracking.uri and store.uri)
    return from_dict(stored), dataclasses.replace(config, tracking=tracking)


@contextlib.contextmanager
def stored_code_if_absent(store: Store, run: RunInfo) -> Iterator[None]:
    """In another folder, the user's modules come from the run's own copy."""
    folder = code_that_is_absent(store, run)
    if folder is None:
        yield
        return
    note(f"The modules of {run.name} are not in this folder, so its stored copy of them is used.")
    with code_root(folder):
        yield


def code_that_is_absent(store: Store, run: RunInfo) -> Path | None:
    """Return the run's copy of the user's modules, if the working folder does not have them."""
    try:
        folder = fetch(store, run, CODE)
    except FileNotFoundError:
        return None
    if run.script:
        return None if os.path.isfile(run.script) else folder
    stored = (file.relative_to(folder) for file in folder.rglob("*.py") if file.name != "__init__.py")
    is_here = any(user_module(".".join(file.with_suffix("").parts)) for file in stored)
    return None if is_here else folder
