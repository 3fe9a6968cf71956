"""One sweep from start to end. This wires the other parts."""

import contextlib
import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.compose import ConfigDir
from orchestrator.config.overrides import script_overrides
from orchestrator.config.user_code import code_root
from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.errors import Stopped, UserError
from orchestrator.run.provenance import how_to_continue
from orchestrator.sweeps import job
from orchestrator.sweeps import parent as parents
from orchestrator.sweeps.board import Board
from orchestrator.sweeps.data import SharedData
from orchestrator.sweeps.driver import SweepDriver
from orchestrator.sweeps.machines import Capacity, open_capacity
from orchestrator.sweeps.plan import SweepPlan, user_conf_folders, widened
from orchestrator.sweeps.pool import PoolJob
from orchestrator.sweeps.record import CODE, CONF, FOLDER, SweepRecord
from orchestrator.sweeps.search import open_search, planned_trials
from orchestrator.sweeps.space import Space, space_of_command
from orchestrator.sweeps.trials import Objective, TrialRecord, best_trial
from orchestrator.terminal import count, note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import fetch_required
from orchestrator.tracking.recorder import Recorder
from orchestrator.tracking.session import open_store, store_at
from orchestrator.tracking.store import RunInfo, ServerUnavailable, Store, describe
from orchestrator.training.cadence import TimeBudget
from orchestrator.training.stop import Stop


@dataclass(frozen=True)
class SweepResult:
    id: str
    name: str
    space: Space
    trials: list[TrialRecord]
    objective: Objective | None
    store: Store
    left: int = 0  # trials that search.max_minutes left no time for

    @property
    def best(self) -> TrialRecord | None:
        return best_trial(self.trials, self.objective)


def sweep(overrides: Sequence[str] | str) -> SweepResult:
    """Run a sweep, or continue it, as `-m` does.

    Args:
        overrides: As on the command line. For a script, its name and arguments come last:
            `["script.args.lr=1e-3,1e-2", "train.py"]`.

    Returns:
        The sweep, with its `id`, `name`, `trials` and `best` trial. A trial has `choices`, `state`, `score`,
        `run_id` and `error`; one that has failed raises nothing.

    Raises:
        UserError: For a bad config, bad input or a missing device.
    """
    return start_sweep(script_overrides(shlex.split(overrides) if isinstance(overrides, str) else overrides))


def start_sweep(overrides: Sequence[str], config_dir: ConfigDir = None) -> SweepResult:
    ledger = TimeLedger()
    plan = SweepPlan.of(space_of_command(overrides, config_dir), config_dir)
    with Stop() as stop, open_capacity(plan, store_at(plan.shared.tracking.uri)) as capacity:
        data = SharedData(open_store(plan.shared.tracking.uri, create=not plan.relative_source))
        plan = parents.settle_source(data, plan)
        fingerprints = data.prepare_all(plan.checked)
        parent = parents.open_parent(data.store, plan, fingerprints, overrides)
        return _Sweep(plan, parent, data, capacity, fingerprints, ledger).run(stop)


def resume_sweep(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None
) -> SweepResult:
    ledger, stored = TimeLedger(), SweepRecord(fetch_required(store, run, FOLDER))
    with code_root(stored.folder / CODE):
        source_id = run.tags.get(tags.INITIALISED_FROM)
        plan = widened(stored.space(), overrides, stored.config_dir or config_dir, source_id)
        with Stop() as stop, open_capacity(plan, store) as capacity:
            data = SharedData(store)
            fingerprints = data.prepare_all(plan.checked)
            if not set(stored.fingerprints()) <= set(fingerprints):
                raise UserError(
                    f"The data has changed since the sweep {run.name} started.\n"
                    "Put it back, pass its new place as data.path, or start a new sweep with -m."
                )
            return _Sweep(plan, Recorder.reopen(store, run), data, capacity, fingerprints, ledger).run(stop)


@dataclass
class _Sweep:
    plan: SweepPlan
    parent: Recorder
    data: SharedData
    capacity: Capacity
    fingerprints: list[str]
    ledger: TimeLedger  # runs from the command's start
    trials: list[TrialRecord] = field(default_factory=list)

    @property
    def record(self) -> SweepRecord:
        return SweepRecord(self.parent.files / FOLDER)

    def run(self, stop: Stop) -> SweepResult:
        try:
            with self.parent:
                self._save_plan()
                with code_root(self.record.folder / CODE):
                    self._load_trials()
                    left = self._drive(stop)
                parents.store_page(self.data.store, self.parent)
        except Stopped as stopped:
            raise Stopped(self._how_to_continue(), stopped.exit_status - 128) from None
        parent, objective = self.parent, self.record.objective()
        return SweepResult(
            parent.id, parent.name, self.plan.space, self.trials, objective, self.data.store, left
        )

    def _how_to_continue(self) -> str:
        done = count(sum(trial.ended for trial in self.trials), "trial")
        advice = how_to_continue(self.data.store, self.parent.name, self.plan.shared.resume == "auto")
        return f"Stopped {self.parent.name} after {done}.\n{advice}"

    def _save_plan(self) -> None:
        plan, record = self.plan, self.record
        record.snapshot(CODE, plan.modules())
        folders = [] if plan.shared.script.path else user_conf_folders(plan.configs.config_dir)
        files = ((folder, file) for folder in folders for file in folder.rglob("*.yaml"))
        record.snapshot(CONF, {file.relative_to(folder).as_posix(): file for folder, file in files})
        plan.configs.config_dir = record.config_dir
        record.save_plan(plan.space, self.fingerprints)
        self.parent.set_tags(parents.identity_tags(plan, self.fingerprints))
        parents.describe_parent(self.data.store, self.parent, plan)

    def _load_trials(self) -> None:
        self.trials = self.record.trials()
        for trial in self.trials:
            trial.choices = self.plan.completed(trial.choices)
            if trial.state == "failed" and self.plan.shared.search.retry_failed:
                trial.state, trial.error = "waiting", None
                self.record.save_trial(trial)
            if not trial.ended:
                trial.choices = self.plan.with_secrets(trial.choices)

    def _drive(self, stop: Stop) -> int:
        """Returns how many of the planned trials have not ended."""
        settings, space, trials = self.plan.shared.search, self.plan.space, self.trials
        name, objective = self.parent.name, self.record.objective()
        planned = planned_trials(settings, space, trials)
        if trials:
            done = sum(trial.ended for trial in trials)
            note(f"Continuing the sweep {name}: {done} of {planned} trials are done.")
        else:
            at_once = min(self.capacity.slots, planned)
            note(f"Sweep {name}: {count(planned, 'trial')} by {settings.kind} search, {at_once} at a time.")
        driver = SweepDriver(
            settings=settings,
            trials=trials,
            planned=planned,
            objective=objective,
            search=open_search(settings, space, trials, objective),
            pool=self.capacity.pool,
            record=self.record,
            board=Board(space, trials, planned),
            job_for=self._job,
            on_end=self._on_end,
            is_out_of_time=functools.partial(TimeBudget(settings.max_minutes).is_spent, self.ledger),
        )
        with contextlib.closing(driver.pool):
            driver.run(stop)
        parents.record_best(self.parent, trials, driver.objective)
        if failed := sum(trial.state == "failed" for trial in trials):
            self.parent.set_tags({tags.ERROR: f"{failed} of {len(trials)} trials failed."})
        self.parent.set_tags({tags.STOPPED_EARLY: "time" if driver.pool.time_up else None})
        return driver.planned - sum(trial.ended for trial in trials)

    def _job(self, trial: TrialRecord) -> PoolJob:
        config, space = self.plan.config_of(trial.choices), self.plan.space
        with contextlib.suppress(ServerUnavailable):  # the trial waits for the server, then prepares its data
            self.data.prepare(config)
        name, overrides = space.name(trial.choices), self.plan.overrides_alone(trial.choices)
        request = job.TrialRequest(
            config, self.parent.id, trial.number, name, overrides, self.record.folder / CODE
        )
        return self.capacity.place(request, self.data.store, trial.threads)

    def _on_end(self, trial: TrialRecord) -> None:
        if trial.state != "failed":
            parents.record_best(self.parent, self.trials, self.record.objective())
            return
        try:
            parents.mark_failed(self.data.store, self.parent, trial)
        except UserError as error:  # the server is down, which must not stop the other trials
            warn(f"could not mark trial {trial.number} as failed in MLflow: {describe(error)}")
