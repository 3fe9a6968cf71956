"""A cross-validation from start to end. Its folds are placed, watched and retried as a grid's trials are."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.identity import modules_of
from orchestrator.config.placement import SearchSettings
from orchestrator.config.schema import Config
from orchestrator.config.search_path import ConfigDir
from orchestrator.config.user_code import code_root
from orchestrator.errors import RunFailed, UserError
from orchestrator.inference.model_files import CODE
from orchestrator.jobs import folds
from orchestrator.jobs.resume import resumed_config, stored_code_if_absent
from orchestrator.jobs.sweeps.board import Board
from orchestrator.jobs.sweeps.driver import SweepDriver
from orchestrator.jobs.sweeps.job import TrialRequest
from orchestrator.jobs.sweeps.machines import Capacity, open_capacity
from orchestrator.jobs.sweeps.parent import mark_failed
from orchestrator.jobs.sweeps.pool import PoolJob
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.search import Grid
from orchestrator.jobs.sweeps.space import SearchAxis, Space
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.jobs.train import point_out_search_keys
from orchestrator.runs.result import RunResult
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.session import open_store, store_at
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

FOLDER = "folds"  # among the parent's files, in the format of a sweep's record


@dataclass(frozen=True)
class FoldPlan:
    shared: Config

    @property
    def checked(self) -> list[Config]:
        return folds.fold_configs(self.shared)

    @property
    def size(self) -> int:
        return self.shared.data.folds or 0

    def modules(self) -> dict[str, Path]:
        return modules_of(self.shared)


def start_folds(config: Config, overrides: Sequence[str]) -> RunResult:
    """Train the folds of a config, or continue them.

    Raises:
        UserError: For a bad config, bad input or a missing device.
        RunFailed: If a fold could not finish.
    """
    point_out_search_keys(config, used=("parallel", "retries"))
    with Stop() as stop, open_capacity(FoldPlan(config), store_at(config.tracking.uri)) as capacity:
        store = open_store(config.tracking.uri)
        with folds.open_matching_parent(store, config, overrides) as parent:
            return _train(store, config, overrides, parent, capacity, stop)


def resume_folds(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None
) -> RunResult:
    """Continue the folds of `run`, with the config and the code that it started with."""
    with stored_code_if_absent(store, run):
        config, changed = resumed_config(store, run, overrides, config_dir)
        if changed:
            raise UserError(f"The folds of {run.name} cannot change their length.\nTrain them anew with it.")
        if run.has_ended:
            note(f"The folds of {run.name} have finished.")
            return RunResult.from_record(run.id, run.name, run.metrics, run.tags)
        with Stop() as stop, open_capacity(FoldPlan(config), store) as capacity:
            if folds.prepare_folds(config, store, [run]) != run.tags[tags.DATA_FINGERPRINT]:
                raise UserError(
                    f"The data has changed since {run.name} started.\n"
                    "Put it back, pass its new place as data.path, or train the folds anew."
                )
            with folds.open_parent(store, config, {}, run) as parent:
                typed = [*json.loads(run.tags[tags.OVERRIDES]), *overrides]
                return _train(store, config, typed, parent, capacity, stop)


def _train(
    store: Store, config: Config, overrides: Sequence[str], parent: Recorder, capacity: Capacity, stop: Stop
) -> RunResult:
    configs, record = folds.fold_configs(config), SweepRecord(parent.files / FOLDER)
    space = Space((), {"data.fold": SearchAxis(values=tuple(map(str, range(len(configs)))))})
    trials = record.trials()
    for trial in trials:
        if trial.state == "failed":  # there is no result without it
            trial.state, trial.error = "waiting", None

    def job_for(trial: TrialRecord) -> PoolJob:
        fold, name = trial.number, folds.fold_name(parent, trial.number)
        typed = [*overrides, f"data.fold={fold}"]
        request = TrialRequest(configs[fold], parent.id, fold, name, typed, parent.files / CODE)
        return capacity.place(request, store, trial.threads)

    def on_end(trial: TrialRecord) -> None:
        if trial.state == "failed":
            capacity.pool.wind_down()
            with contextlib.suppress(UserError):  # the server is down, and the next command marks the fold
                mark_failed(store, parent, trial)

    note(f"Training {parent.name}: {len(configs)} folds, {min(capacity.slots, len(configs))} at a time.")
    driver = SweepDriver(
        settings=SearchSettings(retries=config.search.retries),
        trials=trials,
        planned=len(configs),
        objective=record.objective(),
        search=Grid(space, trials),
        pool=capacity.pool,
        record=record,
        board=Board(space, trials, len(configs), noun="fold"),
        job_for=job_for,
        on_end=on_end,
    )
    with contextlib.closing(driver.pool), code_root(parent.files / CODE):
        driver.run(stop)
    for trial in trials:
        if trial.state == "failed":
            failure = UserError if trial.number in driver.refused else RunFailed
            raise failure(f"Fold {trial.number} of {parent.name} failed. {trial.error}")
    return folds.finish_parent(store, parent)
