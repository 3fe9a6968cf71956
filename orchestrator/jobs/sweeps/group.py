"""A group of runs under one parent, and what trains them. Sweeps, folds and populations are groups."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.callbacks.pruning import PruningReport
from orchestrator.engine.objective import Objective
from orchestrator.errors import OrchestratorError, RunFailed, UserError
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.sweeps.board import Board
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.search import Grid
from orchestrator.jobs.sweeps.space import Space
from orchestrator.jobs.sweeps.trials import Search, TrialRecord, choose_objective
from orchestrator.reports.summary import is_known_only_at_the_end, number
from orchestrator.runs.open_run import WAITING
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import RunInfo, Store, describe
from orchestrator.terminal import warn

Result = TypeVar("Result")


class Executor(Protocol):
    """Where a group's runs train: in this process, or on Ray."""

    slots: int  # how many train at once

    def train(self, group: "Group", due: Sequence[TrialRecord]) -> None:
        """Train the trials that are `due` and those that the group proposes, until each ends or pauses."""


class Group(abc.ABC, Generic[Result]):
    """Gives the spec of each child, records what it reports before acting on it, and reduces the results.

    Attributes:
        planned: How many trials it will have in the end.
        objective: What they are ranked by, once one has said what its task measures.
        is_ending: Whether no further trial is to start.
    """

    noun = "trial"
    has_rounds = False

    def __init__(
        self, store: Store, parent: Recorder, record: SweepRecord, settings: SearchSettings, space: Space
    ) -> None:
        self.store = store
        self.parent = parent
        self.record = record
        self.settings = settings
        self.space = space
        self.trials = record.trials()
        self.objective = record.objective()
        self.planned = space.size or 0
        self.is_ending = False
        self._refused: set[int] = set()

    @abc.abstractmethod
    def spec_of(self, trial: TrialRecord) -> JobSpec: ...

    @abc.abstractmethod
    def on_end(self, trial: TrialRecord) -> None:
        """Act on a trial that has finished, been pruned or failed."""

    @abc.abstractmethod
    def reduce(self) -> Result:
        """Record what the trials come to on the parent, and return it."""

    @functools.cached_property
    def search(self) -> Search:
        return Grid(self.space, self.trials)

    @functools.cached_property
    def board(self) -> Board:
        return Board(self.space, self.trials, self.planned, self.noun)

    def is_out_of_time(self) -> bool:
        return False

    def propose(self) -> TrialRecord | None:
        """Add the next trial, unless all that are planned or possible exist."""
        if len(self.trials) >= self.planned:
            return None
        choices = self.search.propose(len(self.trials))
        if choices is None:
            self.planned = len(self.trials)
            return None
        return self.add(TrialRecord(len(self.trials), choices))

    def add(self, trial: TrialRecord) -> TrialRecord:
        self.record.save_trial(trial)
        self.trials.append(trial)
        return trial

    def on_report(self, trial: TrialRecord, report: PruningReport) -> bool:
        """Return whether to prune. A trial that repeats a report, from a checkpoint, gets the same answer."""
        if trial.has_reported(report.step):
            return report.step == trial.pruned_at
        trial.steps = report.step
        if not report.scores and self.settings.compares_evaluations:
            raise UserError(
                f"search={self.settings.kind} needs validation scores.\nSet data.validation_fraction above 0."
            )
        if not report.scores or is_known_only_at_the_end(self.settings.metric):
            return False
        objective = self._objective_of(report, report.scores)
        score = report.scores.get(objective.metric, math.nan)
        if math.isfinite(score):
            trial.evaluations.append((report.step, score))
            trial.score = self.search.score_of(trial.evaluations, objective)
            if self.search.should_prune(trial, objective):
                trial.pruned_at = report.step
        self.record.save_trial(trial)
        return report.step == trial.pruned_at

    def on_result(self, trial: TrialRecord, result: RunResult) -> None:
        trial.state = "pruned" if result.stopped_by == "pruning" else "finished"
        trial.run_id = result.id
        trial.steps = result.steps
        objective = self._objective_of(result, result.metrics)
        trial.score = self.final_score(trial, result, objective)
        if trial.score is None:
            self.board.say(trial, f"has no {objective.metric}, so it is not ranked. See search.metric.")
        self._end(trial)

    def on_failure(self, trial: TrialRecord, error: str, is_refused: bool = False) -> None:
        """Record that a trial has failed. `is_refused` says that it was for a mistake of the user's."""
        trial.state = "failed"
        trial.score = None
        trial.error = error
        if is_refused:
            self._refused.add(trial.number)
        try:
            self._mark_failed(trial)
        except UserError as outage:  # the server is down, which must not stop the other trials
            warn(f"could not mark {self.noun} {trial.number} as failed in MLflow: {describe(outage)}")
        self._end(trial)

    def final_score(self, trial: TrialRecord, result: RunResult, objective: Objective) -> float | None:
        if trial.evaluations:
            return self.search.score_of(trial.evaluations, objective)
        return number(result.metrics.get(objective.metric))

    def check_objective(self, objective: Objective) -> None:
        """Raise `UserError` if the trials cannot be judged by it."""
        return

    def failure(self, trial: TrialRecord, message: str) -> OrchestratorError:
        """Return the error that ends the command for a failed trial."""
        if trial.number in self._refused:
            return UserError(message)
        return RunFailed(message)

    def runs_of(self, trial: TrialRecord) -> list[RunInfo]:
        return runs_tagged(self.store, {tags.PARENT: self.parent.id, tags.TRIAL: str(trial.number)})

    def _end(self, trial: TrialRecord) -> None:
        self.record.save_trial(trial)
        self.search.note_end(trial, self.objective)
        self.board.announce_end(trial, self.objective)
        self.on_end(trial)

    def _mark_failed(self, trial: TrialRecord) -> None:
        """Link a failed trial to its run, and say so there if its worker did not live to."""
        for run in self.runs_of(trial)[:1]:
            trial.run_id = run.id
            if run.status in ("RUNNING", "KILLED", WAITING):
                recorder = Recorder.reopen(self.store, run, wait_s=10, is_known_dead=True)
                recorder.set_tags({tags.ERROR: trial.error})
                recorder.end("FAILED")

    def _objective_of(self, source: PruningReport | RunResult, logged: Mapping[str, float]) -> Objective:
        if self.objective is None:
            main = Objective.of(source.main_metric, source.higher_is_better)
            objective = choose_objective(self.settings, main, logged)
            self.check_objective(objective)
            self.objective = objective
            self.record.save_objective(objective)
        return self.objective
