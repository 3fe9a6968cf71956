"""A sweep whose parent run is open, as a group."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import Self

from orchestrator.config.schema import as_dict
from orchestrator.config.user_code import code_root
from orchestrator.engine.cadence import TimeBudget
from orchestrator.engine.objective import Objective
from orchestrator.errors import Stopped
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.sweeps import parent as parents
from orchestrator.jobs.sweeps.comparable import require_usable_scores, why_unranked
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.group import Executor, Group
from orchestrator.jobs.sweeps.plan import SweepPlan, user_conf_folders
from orchestrator.jobs.sweeps.record import CODE, CONF, FOLDER, SweepRecord
from orchestrator.jobs.sweeps.search import open_search, planned_trials
from orchestrator.jobs.sweeps.space import Space
from orchestrator.jobs.sweeps.trials import Search, TrialRecord, best_trial
from orchestrator.runs.provenance import how_to_continue
from orchestrator.runs.result import RunResult
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import ServerUnavailable, Store
from orchestrator.terminal import count, note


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
        """The best trial. It is None if no trial has a score, or if the scores do not compare."""
        if self.unranked:
            return None
        return best_trial(self.trials, self.objective)

    def reported(self) -> Self:
        """Record that the user has the result. From then on, the same command starts a new sweep."""
        RunFolder(self.store, self.id).mark_reported()
        return self


class Sweep(Group[SweepResult]):
    """Trains each trial once. The `ledger` runs from the command's start."""

    def __init__(
        self, plan: SweepPlan, parent: Recorder, data: SharedData, fingerprints: list[str], ledger: TimeLedger
    ) -> None:
        super().__init__(
            data.store, parent, SweepRecord(parent.files / FOLDER), plan.shared.search, plan.space
        )
        self.plan = plan
        self._data = data
        self._fingerprints = fingerprints
        self._ledger = ledger
        self._first_tags = data.store.get_run(parent.id).tags
        self._best: TrialRecord | None = None  # so far
        self._unranked: str | None = None
        self._where = []  # without these arguments, a trial's command could not find its configs
        if plan.configs.config_dir:
            self._where = ["--config-dir", str(plan.configs.config_dir)]

    def run(self, executor: Executor) -> SweepResult:
        try:
            self._save_plan()
            with code_root(self.record.folder / CODE):
                self._complete_trials()
                self.planned = self.count_trials()
                self._announce(executor.slots)
                self._decide_ranking(self.objective)
                self.train(executor)
            return self.reduce()
        except Stopped as stopped:
            done = count(self._ended, "trial")
            stopped.message = f"Stopped {self.parent.name} after {done}.\n{self.how_to_continue()}"
            raise

    def count_trials(self) -> int:
        return planned_trials(self.settings, self.space, self.trials)

    def in_words(self) -> str:
        return f"{count(self.planned, 'trial')} by {self.settings.kind} search"

    def train(self, executor: Executor) -> None:
        executor.train(self, self.trials)

    def how_to_continue(self) -> str:
        return how_to_continue(self.store, self.parent.name, self.plan.shared.resume == "auto")

    @functools.cached_property
    def search(self) -> Search:
        has_folds = trains_all_folds(self.plan.shared)
        return open_search(self.settings, self.space, self.trials, self.objective, has_folds)

    def is_out_of_time(self) -> bool:
        return TimeBudget(self.settings.max_minutes).is_spent(self._ledger)

    def spec_of(self, trial: TrialRecord) -> JobSpec:
        config = self.plan.config_of(trial.choices)
        with contextlib.suppress(ServerUnavailable):  # the trial waits for the server, then prepares its data
            self._data.prepare(config)
        # The trials of a sweep must scale alike, whichever release started it.
        task = migrations.run_config(as_dict(config), self._first_tags)["task"]
        return JobSpec(
            dataclasses.replace(config, task=task),
            parent=self.parent.id,
            number=trial.number,
            name=self.space.name(trial.choices),
            overrides=[*self._where, *self.plan.overrides_alone(trial.choices)],
            code=self.record.folder / CODE,
        )

    def final_score(self, trial: TrialRecord, result: RunResult, objective: Objective) -> float | None:
        is_runs_own = objective == Objective.of(result.main_metric, result.higher_is_better)
        if self.plan.workload.reads_own_data and is_runs_own and result.best_score is not None:
            return result.best_score  # a program's evaluations may include those of its earlier models
        return super().final_score(trial, result, objective)

    def check_objective(self, objective: Objective) -> None:
        require_usable_scores(self.plan, self._data, objective.metric)
        self._decide_ranking(objective)

    def on_end(self, trial: TrialRecord) -> None:
        if trial.state != "failed":
            self._record_best([self._best, trial] if self._best else self.trials)

    def reduce(self) -> SweepResult:
        parent = self.parent
        self._record_best(self.trials)
        if failed := sum(trial.state == "failed" for trial in self.trials):
            parent.set_tags({tags.ERROR: f"{failed} of {len(self.trials)} trials failed."})
        parent.set_tags({tags.STOPPED_EARLY: "time" if self.is_ending else None})
        parents.store_page(self.store, parent)
        left = max(self.planned, len(self.trials)) - self._ended
        return SweepResult(
            parent.id, parent.name, self.space, self.trials, self.objective, self.store, left, self._unranked
        )

    @property
    def _ended(self) -> int:
        return sum(trial.ended for trial in self.trials)

    def _save_plan(self) -> None:
        plan = self.plan
        record = self.record
        record.snapshot(CODE, plan.modules())
        if not plan.workload.reads_own_data:  # a `conf/` beside a program may be its own
            folders = user_conf_folders(plan.configs.config_dir)
            files = ((folder, file) for folder in folders for file in folder.rglob("*.yaml"))
            record.snapshot(CONF, {file.relative_to(folder).as_posix(): file for folder, file in files})
        plan.configs.config_dir = record.config_dir
        record.save_plan(plan.space, self._fingerprints)
        self.parent.set_tags(parents.sweep_tags(plan, self._fingerprints))
        parents.describe_parent(self.store, self.parent, plan)

    def _complete_trials(self) -> None:
        for trial in self.trials:
            trial.choices = self.plan.completed(trial.choices)
            if trial.state == "failed" and self.settings.retry_failed:
                trial.try_again()
                self.record.save_trial(trial)
            if not trial.ended:
                trial.choices = self.plan.with_secrets(trial.choices)

    def _announce(self, slots: int) -> None:
        name = self.parent.name
        if self.trials:
            note(f"Continuing the sweep {name}: {self._ended} of {self.planned} trials are done.")
        else:
            note(f"Sweep {name}: {self.in_words()}, {min(slots, self.plan.size)} at a time.")

    def _decide_ranking(self, objective: Objective | None) -> None:
        """Record whether the scores compare. That a loss matters shows only once a trial is scored by it."""
        reason = why_unranked(self.plan, self._data, objective.metric if objective else None)
        if reason and not self._unranked:
            note(f"No trial will be called the best, because {reason}.")
        self._unranked = reason
        self.parent.set_tags({tags.UNRANKED: reason})
        if reason:  # a sweep that was ranked may since have been given other data or another target
            self.parent.set_tags({tags.BEST_TRIAL: None, tags.BEST_SCORE: None})

    def _record_best(self, candidates: list[TrialRecord]) -> None:
        if self._unranked or not self.objective:
            return
        self._best = best_trial(candidates, self.objective)
        if self._best and self._best.score is not None:
            self.parent.log_metrics(self._ended, {"sweep/best_score": self._best.score})
            self.parent.set_tags(
                {
                    tags.MAIN_METRIC: self.objective.metric,
                    tags.DIRECTION: "maximize" if self.objective.higher_is_better else "minimize",
                    tags.BEST_SCORE: self._best.score,
                    tags.BEST_TRIAL: self._best.run_id,
                }
            )
