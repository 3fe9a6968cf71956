"""A sweep whose parent run is open: its record, its trials and its result."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from orchestrator.config.user_code import code_root
from orchestrator.engine.cadence import TimeBudget
from orchestrator.errors import Stopped, UserError
from orchestrator.jobs.sweeps import job
from orchestrator.jobs.sweeps import parent as parents
from orchestrator.jobs.sweeps.board import Board
from orchestrator.jobs.sweeps.comparable import require_usable_scores, why_unranked
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.driver import SweepDriver
from orchestrator.jobs.sweeps.machines import Capacity
from orchestrator.jobs.sweeps.plan import SweepPlan, user_conf_folders
from orchestrator.jobs.sweeps.pool import PoolJob
from orchestrator.jobs.sweeps.record import CODE, CONF, FOLDER, SweepRecord
from orchestrator.jobs.sweeps.search import Search, open_search, planned_trials
from orchestrator.jobs.sweeps.space import Space
from orchestrator.jobs.sweeps.trials import Objective, TrialRecord, best_trial
from orchestrator.runs.provenance import how_to_continue
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import ServerUnavailable, Store, describe
from orchestrator.terminal import count, note, warn


@dataclass(frozen=True)
class SweepResult:
    id: str
    name: str
    space: Space
    trials: list[TrialRecord]
    objective: Objective | None
    store: Store
    left: int = 0  # trials that search.max_minutes left no time for
    unranked: str | None = None  # why the trials' scores do not compare

    @property
    def best(self) -> TrialRecord | None:
        """None if no trial has a score, or if the scores do not compare."""
        if self.unranked:
            return None
        return best_trial(self.trials, self.objective)

    def reported(self) -> Self:
        """Call as the user gets the result. From then on, the same command starts a new sweep."""
        RunFolder(self.store, self.id).mark_reported()
        return self


@dataclass
class Sweep:
    """Trains each trial once. A subclass may plan, propose, request and order them in another way."""

    plan: SweepPlan
    parent: Recorder
    data: SharedData
    capacity: Capacity
    fingerprints: list[str]
    ledger: TimeLedger  # runs from the command's start
    trials: list[TrialRecord] = field(default_factory=list)
    _best: TrialRecord | None = None  # so far
    _unranked: str | None = None
    _where: Sequence[str] = ()  # without these arguments, a trial's command could not find its configs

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
            done = count(sum(trial.ended for trial in self.trials), "trial")
            message = f"Stopped {self.parent.name} after {done}.\n{self.how_to_continue()}"
            raise Stopped(message, stopped.exit_status - 128) from None
        parent, objective = self.parent, self.record.objective()
        return SweepResult(
            parent.id,
            parent.name,
            self.plan.space,
            self.trials,
            objective,
            self.data.store,
            left,
            self._unranked,
        )

    def how_to_continue(self) -> str:
        return how_to_continue(self.data.store, self.parent.name, self.plan.shared.resume == "auto")

    def planned(self) -> int:
        return planned_trials(self.plan.shared.search, self.plan.space, self.trials)

    def in_words(self, planned: int) -> str:
        return f"{count(planned, 'trial')} by {self.plan.shared.search.kind} search"

    def search(self) -> Search:
        return open_search(self.plan.shared.search, self.plan.space, self.trials, self.record.objective())

    def train(self, driver: SweepDriver, stop: Stop) -> None:
        driver.run(stop)

    def request(self, trial: TrialRecord) -> job.TrialRequest:
        config, overrides = self.plan.config_of(trial.choices), self.plan.overrides_alone(trial.choices)
        name, code = self.plan.space.name(trial.choices), self.record.folder / CODE
        return job.TrialRequest(config, self.parent.id, trial.number, name, [*self._where, *overrides], code)

    def _save_plan(self) -> None:
        plan, record = self.plan, self.record
        record.snapshot(CODE, plan.modules())
        folders = [] if plan.shared.script.path else user_conf_folders(plan.configs.config_dir)
        files = ((folder, file) for folder in folders for file in folder.rglob("*.yaml"))
        record.snapshot(CONF, {file.relative_to(folder).as_posix(): file for folder, file in files})
        if plan.configs.config_dir:
            self._where = ["--config-dir", str(plan.configs.config_dir)]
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
        planned = self.planned()
        if trials:
            done = sum(trial.ended for trial in trials)
            note(f"Continuing the sweep {name}: {done} of {planned} trials are done.")
        else:
            at_once = min(self.capacity.slots, self.plan.size)
            note(f"Sweep {name}: {self.in_words(planned)}, {at_once} at a time.")
        self._decide_ranking(objective)
        driver = SweepDriver(
            settings=settings,
            trials=trials,
            planned=planned,
            objective=objective,
            search=self.search(),
            pool=self.capacity.pool,
            record=self.record,
            board=Board(space, trials, planned),
            job_for=self._job,
            on_end=self._on_end,
            is_of_scripts=bool(self.plan.shared.script.path),
            is_out_of_time=functools.partial(TimeBudget(settings.max_minutes).is_spent, self.ledger),
            check_objective=self._check_objective,
        )
        with contextlib.closing(driver.pool):
            self.train(driver, stop)
        ended = sum(trial.ended for trial in trials)
        if not self._unranked:
            parents.record_best(self.parent, best_trial(trials, driver.objective), ended, driver.objective)
        if failed := sum(trial.state == "failed" for trial in trials):
            self.parent.set_tags({tags.ERROR: f"{failed} of {len(trials)} trials failed."})
        self.parent.set_tags({tags.STOPPED_EARLY: "time" if driver.pool.time_up else None})
        return max(driver.planned, len(trials)) - ended

    def _check_objective(self, objective: Objective) -> None:
        require_usable_scores(self.plan, self.data, objective.metric)
        self._decide_ranking(objective)

    def _decide_ranking(self, objective: Objective | None) -> None:
        """Whether a loss matters is known only once a trial has said what it is scored by."""
        reason = why_unranked(self.plan, self.data, objective.metric if objective else None)
        if reason and not self._unranked:
            note(f"No trial will be called the best, because {reason}.")
        self._unranked = reason
        parents.record_ranking(self.parent, reason)

    def _job(self, trial: TrialRecord) -> PoolJob:
        request = self.request(trial)
        with contextlib.suppress(ServerUnavailable):  # the trial waits for the server, then prepares its data
            self.data.prepare(request.config)
        return self.capacity.place(request, self.data.store, trial.threads)

    def _on_end(self, trial: TrialRecord) -> None:
        if trial.state != "failed":
            if self._unranked:
                return
            objective = self.record.objective()
            self._best = best_trial([self._best, trial] if self._best else self.trials, objective)
            parents.record_best(self.parent, self._best, sum(one.ended for one in self.trials), objective)
            return
        try:
            parents.mark_failed(self.data.store, self.parent, trial)
        except UserError as error:  # the server is down, which must not stop the other trials
            warn(f"could not mark trial {trial.number} as failed in MLflow: {describe(error)}")
