"""One sweep from start to end. This wires the other parts."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.config.compose import ConfigDir
from orchestrator.config.placement import DeviceSettings
from orchestrator.config.user_code import code_root
from orchestrator.errors import Stopped, UserError
from orchestrator.files import workspace
from orchestrator.run.provenance import command_for
from orchestrator.sweeps import job, machines
from orchestrator.sweeps import parent as parents
from orchestrator.sweeps.board import Board
from orchestrator.sweeps.configs import user_conf_folders
from orchestrator.sweeps.data import SharedData
from orchestrator.sweeps.driver import Driver
from orchestrator.sweeps.objective import Objective
from orchestrator.sweeps.placement import Demand, demand_of
from orchestrator.sweeps.plan import Plan, widened
from orchestrator.sweeps.pool import Job, Pool
from orchestrator.sweeps.record import CODE, CONF, FOLDER, SweepRecord
from orchestrator.sweeps.search import open_search, planned_trials
from orchestrator.sweeps.space import Space, space_of_command
from orchestrator.sweeps.trial import TrialRecord
from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import fetch_required
from orchestrator.tracking.lookup import RunInfo
from orchestrator.tracking.opening import open_store
from orchestrator.tracking.recorder import Recorder
from orchestrator.tracking.store import Store, describe
from orchestrator.training.stop import Stop

# What the command that repeats one trial leaves out.
_OF_THE_SWEEP = r"\+*(search[.=]|run_name=|device\.threads=)"


@dataclass(frozen=True)
class SweepResult:
    id: str
    name: str
    space: Space
    trials: list[TrialRecord]
    objective: Objective | None
    store: Store


def start_sweep(overrides: Sequence[str], config_dir: ConfigDir = None) -> SweepResult:
    plan = Plan.of(space_of_command(overrides, config_dir), config_dir)
    with Stop() as stop, _workers(plan, Store(plan.shared.tracking.uri)) as workers:
        data = SharedData(open_store(plan.shared.tracking.uri))
        fingerprints = data.prepare_all(plan.checked)
        parent = parents.open_parent(data.store, plan, fingerprints, overrides)
        return _Sweep(plan, parent, data, workers, fingerprints).run(stop)


def resume_sweep(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None
) -> SweepResult:
    stored = SweepRecord(fetch_required(store, run, FOLDER))
    with code_root(stored.folder / CODE):
        plan = widened(stored.space(), overrides, stored.config_dir or config_dir)
        with Stop() as stop, _workers(plan, store) as workers:
            data = SharedData(store)
            fingerprints = data.prepare_all(plan.checked)
            if not set(stored.fingerprints()) <= set(fingerprints):
                raise UserError(
                    f"The data has changed since the sweep {run.name} started.\n"
                    "Put it back, pass its new place as data.path, or start a new sweep with -m."
                )
            return _Sweep(plan, Recorder.reopen(store, run), data, workers, fingerprints).run(stop)


class _Workers:
    """The pool, with what each kind of trial takes of it."""

    def __init__(self, plan: Plan, found: machines.Machines, store: Store) -> None:
        self._plan, self._machines = plan, found
        self._demands: dict[str, Demand] = {}
        # A cluster's workers have an environment of their own, and need the server's credentials.
        settings = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        warm_up = functools.partial(job.warm_up, Path.cwd(), settings)
        # On this machine the pool counts the cores itself, which leaves Ray's to the data's preparation.
        self.pool = Pool(found.ray, found.nodes, warm_up, reserve_cpus=not found.local)
        self.slots = max(self.demand(config.device).slots(found.nodes()) for config in plan.checked)

    def demand(self, device: DeviceSettings, earlier_threads: int | None = None) -> Demand:
        if repr(device) not in self._demands:
            nodes, parallel = self._machines.nodes(), self._plan.shared.search.parallel
            self._demands[repr(device)] = demand_of(device, nodes, self._plan.size, parallel)
        demand = self._demands[repr(device)]
        if device.threads or earlier_threads in (None, demand.threads):
            return demand
        with contextlib.suppress(UserError):  # the machines no longer have that many cores
            return self.demand(replace(device, threads=earlier_threads))
        return demand


@contextlib.contextmanager
def _workers(plan: Plan, store: Store) -> Iterator[_Workers]:
    if plan.shared.ray.address:
        opening = machines.cluster(plan.shared, store, plan.modules())
    else:
        devices = list({repr(config.device): config.device for config in plan.checked}.values())
        opening = machines.this_machine(devices, plan.size, plan.shared.search.parallel)
    with opening as found:
        machines.require_storage(found, plan.checked, workspace())
        workers = _Workers(plan, found, store)
        with contextlib.closing(workers.pool):
            if found.local:
                # They import TensorFlow while this process opens the store and prepares the data.
                workers.pool.prestart(workers.demand(plan.shared.device), plan.size)
            yield workers


class _Sweep:
    def __init__(
        self, plan: Plan, parent: Recorder, data: SharedData, workers: _Workers, fingerprints: list[str]
    ) -> None:
        self.plan, self.parent, self.data, self.workers, self.fingerprints = (
            plan,
            parent,
            data,
            workers,
            fingerprints,
        )
        self.record = SweepRecord(parent.files / FOLDER)
        self.trials: list[TrialRecord] = []

    def run(self, stop: Stop) -> SweepResult:
        try:
            with self.parent:
                self._save_plan()
                with code_root(self.record.folder / CODE):
                    self._drive(stop)
                parents.store_page(self.data.store, self.parent)
        except Stopped as stopped:
            done = sum(trial.ended for trial in self.trials)
            command = command_for(self.data.store, "resume", self.parent.name)
            message = (
                f"Stopped {self.parent.name} after {done} trials.\n"
                f"To continue, run the same command again, or: {command}"
            )
            raise Stopped(message, stopped.exit_status - 128) from None
        objective = self.record.objective()
        return SweepResult(
            self.parent.id, self.parent.name, self.plan.space, self.trials, objective, self.data.store
        )

    def _save_plan(self) -> None:
        plan, record = self.plan, self.record
        record.snapshot(CODE, plan.modules())
        folders = user_conf_folders(plan.configs.config_dir)
        files = {
            file.relative_to(folder).as_posix(): file for folder in folders for file in folder.rglob("*.yaml")
        }
        record.snapshot(CONF, files)
        plan.configs.config_dir = record.config_dir
        record.save_plan(plan.space, self.fingerprints)
        self.parent.set_tags(parents.identity_tags(plan, self.fingerprints))
        parents.describe_parent(self.data.store, self.parent, plan)

    def _drive(self, stop: Stop) -> None:
        settings, space, objective = self.plan.shared.search, self.plan.space, self.record.objective()
        self.trials += self.record.trials()
        for trial in self.trials:
            trial.choices = self.plan.completed(trial.choices)
            if trial.state == "failed" and settings.retry_failed:
                trial.state, trial.error = "waiting", None
                self.record.save_trial(trial)
        planned, done = (
            planned_trials(settings, space, self.trials),
            sum(trial.ended for trial in self.trials),
        )
        at_once = min(self.workers.slots, planned - done)
        if self.trials:
            note(f"Continuing the sweep {self.parent.name}: {done} of {planned} trials are done.")
        else:
            note(
                f"Sweep {self.parent.name}: {planned} trials by {settings.kind} search, {at_once} at a time."
            )
        search = open_search(settings, space, self.trials, objective)
        board = Board(space, self.trials, planned)
        pool = self.workers.pool
        with contextlib.closing(pool):
            Driver(
                settings,
                self.trials,
                planned,
                objective,
                search,
                pool,
                self.record,
                board,
                self._job,
                self._on_end,
            ).run(stop)
        parents.record_best(self.parent, self.trials, self.record.objective())
        if failed := sum(trial.state == "failed" for trial in self.trials):
            self.parent.set_tags({tags.ERROR: f"{failed} of {len(self.trials)} trials failed."})

    def _job(self, trial: TrialRecord) -> Job:
        config = self.plan.configs.of(trial.choices)
        self.data.prepare(config)
        demand = self.workers.demand(config.device, trial.threads)
        placed = replace(
            config,
            device=replace(config.device, threads=demand.threads),
            tracking=replace(config.tracking, uri=self.data.store.uri),
        )
        space = self.plan.space
        alone = [text for text in space.overrides(trial.choices) if not re.match(_OF_THE_SWEEP, text)]
        overrides = [*alone, f"device.threads={demand.threads}"]
        order = job.Order(
            placed,
            self.parent.id,
            trial.number,
            space.name(trial.choices),
            overrides,
            self.record.folder / CODE,
        )
        return Job(trial.number, demand, functools.partial(job.run_trial, order))

    def _on_end(self, trial: TrialRecord) -> None:
        if trial.state != "failed":
            parents.record_best(self.parent, self.trials, self.record.objective())
            return
        try:
            parents.mark_failed(self.data.store, self.parent, trial)
        except UserError as error:  # the server is down, which must not stop the other trials
            warn(f"could not mark trial {trial.number} as failed in MLflow: {describe(error)}")
