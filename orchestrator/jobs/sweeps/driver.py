"""The sweep's loop: keep the workers busy, and record what they report before acting on it."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.callbacks.pruning import PruningReport
from orchestrator.errors import RunFailed, UserError
from orchestrator.jobs.sweeps.board import Board
from orchestrator.jobs.sweeps.kernels import OtherKernels
from orchestrator.jobs.sweeps.member import Waiting
from orchestrator.jobs.sweeps.pool import Died, Pool, PoolJob, Started
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.search import Search
from orchestrator.jobs.sweeps.trials import Objective, TrialRecord, choose_objective
from orchestrator.jobs.sweeps.worker import Asked, Ended, Printed, WorkerEvent
from orchestrator.reports.summary import is_known_only_at_the_end, number
from orchestrator.runs.result import RunResult
from orchestrator.runtime.signals.stop import Stop
from orchestrator.terminal import note

SAVE_SECONDS = 30
MOST_WAITING = 32  # of a grid's trials; the rest are made as they are needed


@dataclass
class SweepDriver:
    settings: SearchSettings
    trials: list[TrialRecord]
    planned: int
    objective: Objective | None  # known once a trial has said what its task measures
    search: Search
    pool: Pool
    record: SweepRecord
    board: Board
    job_for: Callable[[TrialRecord], PoolJob]
    on_end: Callable[[TrialRecord], None]
    is_out_of_time: Callable[[], bool] = lambda: False
    check_objective: Callable[[Objective], None] = lambda objective: None  # raises UserError
    is_of_scripts: bool = False
    refused: set[int] = field(default_factory=set)  # the trials that failed for a mistake of the user's
    _deaths: Counter[int] = field(default_factory=Counter)
    _kernels: dict[int, str] = field(default_factory=dict)
    _heard_at: dict[int, float] = field(default_factory=dict)

    def run(self, stop: Stop, only: Sequence[TrialRecord] | None = None) -> None:
        """Train until each trial has ended or paused. Of those there are, it starts `only` these."""
        for trial in self.trials if only is None else only:
            if not trial.ended:
                trial.state = "waiting"
                self._submit(trial)
        with stop.deferred(), self.board.shown():
            while self._propose(stop) and not stop.requested:
                self._listen()
            if stop.requested:
                self._let_trials_save()
                stop.raise_if_requested()

    def _propose(self, stop: Stop) -> bool:
        """Add the trials that are due. Returns whether any work is left."""
        if self._must_wind_down():
            self.pool.wind_down()
        while len(self.trials) < self.planned and not (stop.requested or self.pool.time_up):
            if not self.pool.has_room and (self.search.learns or self.pool.waiting >= MOST_WAITING):
                break
            choices = self.search.propose(len(self.trials))
            if choices is None:
                self.planned = len(self.trials)
                break
            trial = TrialRecord(len(self.trials), choices)
            self.trials.append(trial)
            self.record.save_trial(trial)
            self._submit(trial)
        return bool(self.pool.running or self.pool.waiting)

    def _must_wind_down(self) -> bool:
        """However short the time, each command trains one trial, so that it ends with a model."""
        has_one = any(self.trials[number].state not in ("failed", "waiting") for number in self._heard_at)
        return self.pool.time_up or (has_one and self.is_out_of_time())

    def _submit(self, trial: TrialRecord) -> None:
        try:
            job = self.job_for(trial)
            self.pool.submit(
                replace(job, demand=replace(job.demand, kernels=self._kernels.get(trial.number)))
            )
        except UserError as error:  # a sampled combination of values that are each fine
            self._end(trial, Ended(error=str(error)))

    def _let_trials_save(self) -> None:
        self.pool.stopping = True
        if self.pool.running:
            note("Stopping: the running trials are saving. Press Ctrl-C again to leave at once.")
        deadline = time.monotonic() + SAVE_SECONDS
        while self.pool.running and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        for job, event in self.pool.events():
            self._handle_event(job, event)
        self.board.redraw(self.objective)

    def _handle_event(self, job: PoolJob, event: Started | Died | WorkerEvent) -> None:
        trial, now = self.trials[job.number], time.monotonic()
        if not isinstance(event, Started):
            trial.seconds += now - self._heard_at[trial.number]
        self._heard_at[trial.number] = now
        match event:
            case Started():
                trial.state, trial.threads = "running", job.demand.threads
                self.record.save_trial(trial)
            case Printed(line):
                self.board.relay(trial, line)
            case Asked(report):
                self.pool.answer(job, self._judge(trial, report))
            case Died(reason) if not self.pool.stopping:
                self._retry(job, trial, reason)
            case Ended(disk_full=True):
                raise RunFailed("The disk is full.\nMake room, then run the same command again.")
            case Ended(stopped=True) if not self.pool.stopping:
                self._retry(job, trial, "it was interrupted")
            case Ended(result=OtherKernels(kernels)):
                trial.state, self._kernels[trial.number] = "waiting", kernels
                self._submit(trial)
            case Ended(result=Waiting() as waiting):
                trial.state, trial.run_id, trial.paused_at = "waiting", waiting.run_id, waiting.step
                self.record.save_trial(trial)
            case Ended(stopped=False):
                self._end(trial, event)

    def _judge(self, trial: TrialRecord, report: PruningReport) -> bool:
        """Whether to prune. A trial that repeats a report, from a checkpoint, gets the same answer."""
        if trial.evaluations and report.step <= trial.evaluations[-1][0]:
            return report.step == trial.pruned_at
        trial.steps = report.step
        del self._deaths[trial.number]
        if not report.scores and self.settings.compares_evaluations:
            raise UserError(
                f"search={self.settings.kind} needs validation scores.\nSet data.validation_fraction above 0."
            )
        if not report.scores or is_known_only_at_the_end(self.settings.metric):
            return False
        objective = self._objective(report, report.scores)
        score = report.scores.get(objective.metric, math.nan)
        if math.isfinite(score):
            trial.evaluations.append((report.step, score))
            trial.score = objective.best(score for _, score in trial.evaluations)
            if self.search.should_prune(trial, objective):
                trial.pruned_at = report.step
        self.record.save_trial(trial)
        return report.step == trial.pruned_at

    def _retry(self, job: PoolJob, trial: TrialRecord, reason: str) -> None:
        self._deaths[trial.number] += 1
        deaths = self._deaths[trial.number]
        if deaths > self.settings.retries:
            self._end(trial, Ended(error=f"It was lost {deaths} times without progress: {reason}."))
            return
        self.board.say(trial, f"was lost: {reason}. It goes on from its last checkpoint.")
        trial.state = "waiting"
        self.pool.submit(job, first=True)

    def _end(self, trial: TrialRecord, end: Ended) -> None:
        if end.error:
            trial.state, trial.score, trial.error = "failed", None, end.error
            self.refused |= {trial.number} if end.refused else set()
        else:
            self._take_outcome(trial, end.result)
        self.on_end(trial)
        self.record.save_trial(trial)
        self.search.note_end(trial, self.objective)
        self.board.announce_end(trial, self.objective)

    def _take_outcome(self, trial: TrialRecord, outcome: RunResult) -> None:
        objective = self._objective(outcome, outcome.metrics)
        trial.state = "pruned" if outcome.stopped_by == "pruning" else "finished"
        trial.run_id, trial.steps = outcome.id, outcome.steps
        scores = [score for _, score in trial.evaluations]
        trial.score = objective.best(scores) if scores else number(outcome.metrics.get(objective.metric))
        is_runs_own = objective == Objective.of(outcome.main_metric, outcome.higher_is_better)
        if self.is_of_scripts and is_runs_own and outcome.best_score is not None:
            trial.score = outcome.best_score  # the evaluations may include those of its earlier models
        if trial.score is None:
            self.board.say(trial, f"has no {objective.metric}, so it is not ranked. See search.metric.")

    def _objective(self, source: PruningReport | RunResult, logged: Mapping[str, float]) -> Objective:
        if self.objective is None:
            main = Objective.of(source.main_metric, source.higher_is_better)
            objective = choose_objective(self.settings, main, logged)
            self.check_objective(objective)
            self.objective = objective
            self.record.save_objective(self.objective)
        return self.objective
