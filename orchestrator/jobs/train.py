"""Train a config: continue its unfinished run if there is one, and else start a new one."""

import contextlib
import dataclasses
import functools
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.compose import compose
from orchestrator.config.identity import differences, forked_hash, identify
from orchestrator.config.placement import SearchSettings
from orchestrator.config.schema import Config, as_dict
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset
from orchestrator.engine.cadence import Halt
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import RunFailed, UserError
from orchestrator.files import whole_folder
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.jobs import folds
from orchestrator.jobs.history import execute_history
from orchestrator.runs.matching import fork_origin, mark_reported, open_matching_run
from orchestrator.runs.open_run import Command, OpenRun, open_run, started_command
from orchestrator.runs.provenance import command_for, identity_tags, origin_tags
from orchestrator.runs.result import RunResult
from orchestrator.runtime.subprocesses.process import current_parent
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.logged_model import versions_that_follow
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.session import open_store, open_store_for_training
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note, warn
from orchestrator.workloads.configured.data import continuable_runs, prepare_for, weights_source
from orchestrator.workloads.configured.reading import (
    has_other_rows,
    require_same_reading,
    with_recorded_fingerprint,
)


@dataclass(frozen=True)
class Trial:
    parent: str  # the sweep's run id
    key: str  # the same whenever the sweep runs this trial
    name: str
    stop: threading.Event | None = None
    time_up: threading.Event | None = None

    @property
    def tags(self) -> dict[str, str]:
        return {tags.PARENT: self.parent, tags.TRIAL: self.key}

    def without_events(self) -> "Trial":
        """As another process can get it."""
        return Trial(self.parent, self.key, self.name)


def train(overrides: Sequence[str] | str = ()) -> RunResult:
    """Train, or continue, as the command does. The folds of `data.folds` train in turn, in this process.

    Args:
        overrides: As on the command line, such as `["+experiment=digits", "trainer.epochs=2"]`.

    Raises:
        UserError: For a bad config, bad input or a missing device.
        RunFailed: If the run started and could not finish.
    """
    arguments = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    config = compose(arguments)
    return mark_reported(train_config(config, arguments), config.tracking.uri)


def train_config(config: Config, overrides: Sequence[str]) -> RunResult:
    """`overrides` are those that gave the config, for the record."""
    if needs_supervisor(config) and not folds.trains_all_folds(config):
        return supervised(functools.partial(train_config, config, overrides))
    point_out_search_keys(config)
    if folds.trains_all_folds(config):
        store = open_store(config.tracking.uri)
        with folds.open_matching_parent(store, config, overrides) as parent:
            return _train_folds_in_turn(store, config, overrides, parent)
    with started_command() as command:
        store = open_store_for_training(config.tracking.uri)
        return start_or_continue(command, store, config, origin_tags(overrides))


def train_trial(config: Config, overrides: Sequence[str], trial: Trial, prune: Pruner | None) -> RunResult:
    """One trial of a sweep. A trial that has already ended gives its result again."""
    if folds.trains_all_folds(config):
        return _train_folded_trial(config, overrides, trial)
    if needs_supervisor(config):
        train_apart = functools.partial(_train_as_chief, config, overrides, trial.without_events())
        return supervised(train_apart, trial.stop, answer=prune, time_up=trial.time_up)
    with started_command(trial.stop, trial.time_up) as command:
        store = open_store(config.tracking.uri)
        if result := ended_trial(store, trial):
            return result
        dataset = prepare_for(config, store, continued=[store.get_run(trial.parent)])
        with open_trial(command, store, config, overrides, trial, dataset.fingerprint) as run:
            return train_open_run(run, dataset, prune)


def _train_as_chief(config: Config, overrides: Sequence[str], trial: Trial) -> RunResult:
    parent = current_parent()
    assert parent
    return train_trial(config, overrides, dataclasses.replace(trial, time_up=parent.time_up), parent.ask)


def ended_trial(store: Store, trial: Trial) -> RunResult | None:
    """The result of a trial that has finished before. Raises `RunFailed` for one that diverged."""
    for earlier in runs_tagged(store, trial.tags)[:1]:
        if tags.DIVERGED in earlier.tags:
            raise RunFailed(earlier.tags.get(tags.ERROR, "The run diverged."))
        if earlier.has_ended:
            return RunResult.from_record(earlier.id, earlier.name, earlier.metrics, earlier.tags)
    return None


def open_trial(
    command: Command, store: Store, config: Config, overrides: Sequence[str], trial: Trial, fingerprint: str
) -> contextlib.AbstractContextManager[OpenRun]:
    # The trials of a sweep must scale alike, whichever release started it.
    task = migrations.run_config(as_dict(config), store.get_run(trial.parent).tags)["task"]
    config = dataclasses.replace(config, task=task)
    run_tags, earlier = _trial_record(store, config, overrides, trial, fingerprint)
    return open_run(command, store, config, run_tags, earlier, trial.name)


def _trial_record(
    store: Store, config: Config, overrides: Sequence[str], trial: Trial, fingerprint: str
) -> tuple[dict, RunInfo | None]:
    """The tags of the trial's run, and that run if it has started before."""
    run_tags = origin_tags(overrides) | trial.tags | identity_tags(identify(config, fingerprint))
    return run_tags | _weights_tags(config, store), next(iter(runs_tagged(store, trial.tags)), None)


def _train_folded_trial(config: Config, overrides: Sequence[str], trial: Trial) -> RunResult:
    store = open_store(config.tracking.uri)
    if result := ended_trial(store, trial):
        return result
    fingerprint = folds.prepare_folds(config, store, [store.get_run(trial.parent)])
    run_tags, earlier = _trial_record(store, config, overrides, trial, fingerprint)
    with folds.open_parent(store, config, run_tags, earlier, trial.name) as parent:
        return _train_folds_in_turn(store, config, overrides, parent, trial.stop)


def _train_folds_in_turn(
    store: Store,
    config: Config,
    overrides: Sequence[str],
    parent: Recorder,
    stop: threading.Event | None = None,
) -> RunResult:
    for number, fold in enumerate(folds.fold_configs(config)):
        trial = Trial(parent.id, str(number), folds.fold_name(parent, number), stop)
        note(f"Training {trial.name}.")
        train_trial(fold, [*overrides, f"data.fold={number}"], trial, None)
    return folds.finish_parent(store, parent)


def start_or_continue(
    command: Command, store: Store, config: Config, run_tags: dict, fork_of: RunInfo | None = None
) -> RunResult:
    origin = fork_origin(run_tags)
    dataset = prepare_like(fork_of, config, store)
    dataset = with_recorded_fingerprint(dataset, continuable_runs(store, config, origin))
    preset = dataset.preprocessor.preset
    identity = identify(config, dataset.fingerprint, preset.digest if preset else "")
    if origin:
        identity = dataclasses.replace(identity, settings=forked_hash(identity.settings, origin))
    run_tags = run_tags | identity_tags(identity) | ({} if fork_of else _weights_tags(config, store))
    with open_matching_run(command, store, config, identity, run_tags) as run:
        return train_open_run(run, dataset)


def prepare_like(run: RunInfo | None, config: Config, store: Store) -> Dataset:
    """The config's data, through the preprocessor of `run` if that has one."""
    stored = None
    with contextlib.suppress(FileNotFoundError):
        stored = fetch(store, run, PREPROCESSOR) if run else None
    return prepare_for(config, store, stored, continued=[run] if run else [])


def train_open_run(
    run: OpenRun, dataset: Dataset, prune: Pruner | None = None, halt: Halt | None = None
) -> RunResult:
    _refuse_to_change_a_registered_model(run)
    # A run keeps the preprocessor that it started with, even where a later release would fit another.
    folder = run.recorder.files / PREPROCESSOR
    if not folder.exists():
        with whole_folder(folder) as unfinished:
            dataset.preprocessor.save(unfinished)
    elif Preprocessor.load(folder) != dataset.preprocessor:
        continued = [run.earlier] if run.earlier else []
        dataset = prepare_for(run.config, run.store, folder, continued=continued)
    return execute_history(_with_data_checked(run, dataset), dataset, prune, halt)


def _with_data_checked(run: OpenRun, dataset: Dataset) -> OpenRun:
    """Compare the rows with those that a continued run has trained on."""
    data = run.config.data
    has_new_data_code = run.has_new_code and (data.transform or data.source_function)
    if not run.earlier or has_new_data_code:
        return run
    require_same_reading(run.store, run.earlier, run.config, dataset)
    if has_other_rows(run.earlier, dataset):
        return dataclasses.replace(run, changes=[*run.changes, "the same files have given other rows"])
    return run


def _refuse_to_change_a_registered_model(run: OpenRun) -> None:
    """Most versions point at a logged model, which an extension leaves alone. Some point at the run."""
    earlier = run.earlier
    if not earlier or not earlier.has_ended:
        return
    is_as_long = earlier.tags[tags.LENGTH] == run.tags[tags.LENGTH]
    if is_as_long and earlier.tags.get(tags.STOPPED_EARLY) != "time":
        return  # it only gives its result again
    with run.store.errors():
        versions = versions_that_follow(run.store, earlier.id)
    if versions:
        trainer = dataclasses.asdict(run.config.trainer)
        limits = [name for name in ("epochs", "max_steps", "max_minutes") if trainer[name] is not None]
        overrides = [f"trainer.{name}={trainer[name]}" for name in limits]
        fork = command_for(run.store, "fork", earlier.id[:12], *overrides)
        raise UserError(
            f"Extending {earlier.name} would change the registered model {versions[0]}, which points at it.\n"
            f"To go on from its checkpoint as a new run: {fork}"
        )


def point_out_search_keys(config: Config, used: Sequence[str] = ()) -> None:
    """Warn of the keys under `search.` that are set, and not among those that the command has `used`."""
    changed = differences(dataclasses.asdict(SearchSettings()), dataclasses.asdict(config.search))
    if keys := ", ".join(f"search.{name}" for name in changed if name not in used):
        best = " trainer.monitor chooses a run's best checkpoint." * ("metric" in changed)
        time = " trainer.max_minutes limits a run's time." * ("max_minutes" in changed)
        warn(f"training one run, on which {keys} has no effect.{best}{time}\nAdd -m to run a sweep.")


def _weights_tags(config: Config, store: Store) -> dict[str, str]:
    """Resolved before the new run exists, which would itself be `last`."""
    source = weights_source(config, store)
    return {tags.INITIALISED_FROM: source.id} if isinstance(source, RunInfo) else {}
