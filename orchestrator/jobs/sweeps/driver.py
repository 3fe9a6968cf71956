"""The executor on Ray: keep the workers busy, and pass on to the group what they report."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.errors import RunFailed, UserError
from orchestrator.jobs.pieces import Waiting
from orchestrator.jobs.sweeps.group import Group
from orchestrator.jobs.sweeps.kernels import OtherKernels
from orchestrator.jobs.sweeps.machines import Capacity, PlannedRuns, open_capacity
from orchestrator.jobs.sweeps.pool import Died, PoolJob, Started
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.jobs.sweeps.worker import Asked, Ended, Printed, WorkerEvent
from orchestrator.runtime.devices.advice import is_start_failure
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking.store import Store
from orchestrator.terminal import note

SAVE_SECONDS = 30
MOST_WAITING = 32  # of a grid's trials; the rest are made as they are needed


class RayExecutor:
    """Runs the trials of one group on Ray, and knows each by its number."""

    def __init__(self, capacity: Capacity, stop: Stop) -> None:
        self.slots = capacity.slots
        self._capacity = capacity
        self._pool = capacity.pool
        self._stop = stop
        self._deaths: Counter[int] = Counter()
        self._kernels: dict[int, str] = {}
        self._heard_at: dict[int, float] = {}

    def train(self, group: Group, due: Sequence[TrialRecord]) -> None:
        self._group = group
        self._pool.keeps_idle_workers = group.has_rounds
        for trial in due:
            if not trial.ended:
                self._submit(trial)
        with self._stop.deferred(), group.board.shown():
            while self._propose() and not self._stop.requested:
                self._listen()
            if self._stop.requested:
                self._let_trials_save()
                self._stop.raise_if_requested()
        if not group.has_rounds:
            self._pool.close()  # which frees the devices while the results are recorded

    def _propose(self) -> bool:
        """Add the trials that are due, and return whether any work is left."""
        group = self._group
        pool = self._pool
        # However short the time, each command trains one trial, so that it ends with a model.
        has_one = any(group.trials[number].state not in ("failed", "waiting") for number in self._heard_at)
        if has_one and group.is_out_of_time():
            group.is_ending = True
        if group.is_ending:
            pool.wind_down()
        while not (self._stop.requested or group.is_ending):
            if not pool.has_room and (group.search.learns or pool.waiting >= MOST_WAITING):
                break
            trial = group.propose()
            if trial is None:
                break
            self._submit(trial)
        return bool(pool.running or pool.waiting)

    def _submit(self, trial: TrialRecord) -> None:
        group = self._group
        trial.state = "waiting"
        try:
            job = self._capacity.place(group.spec_of(trial), group.store, trial.threads)
        except UserError as error:  # a sampled combination of values that are each fine
            group.on_failure(trial, str(error))
            return
        demand = replace(job.demand, kernels=self._kernels.get(trial.number))
        self._pool.submit(replace(job, demand=demand))

    def _let_trials_save(self) -> None:
        self._pool.stopping = True
        if self._pool.running:
            note("Stopping: the running trials are saving. Press Ctrl-C again to leave at once.")
        deadline = time.monotonic() + SAVE_SECONDS
        while self._pool.running and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        for job, event in self._pool.events():
            trial = self._group.trials[job.number]
            now = time.monotonic()
            if not isinstance(event, Started):
                trial.seconds += now - self._heard_at[trial.number]
            self._heard_at[trial.number] = now
            self._handle(job, trial, event)
        self._group.board.redraw(self._group.objective)

    def _handle(self, job: PoolJob, trial: TrialRecord, event: Started | Died | WorkerEvent) -> None:
        group = self._group
        match event:
            case Started():
                trial.state = "running"
                trial.threads = job.demand.threads
                group.record.save_trial(trial)
            case Printed(line):
                group.board.relay(trial, line)
            case Asked(report):
                if not trial.has_reported(report.step):
                    del self._deaths[trial.number]
                self._pool.answer(job, group.on_report(trial, report))
            case Died(reason):
                self._retry(job, trial, reason)
            case Ended(disk_full=True):
                raise RunFailed("The disk is full.\nMake room, then run the same command again.")
            case Ended(error=str(error)) if is_start_failure(error):
                raise UserError(error)
            case Ended(stopped=True):
                self._retry(job, trial, "it was interrupted")
            case Ended(error=str(error), refused=is_refused):
                group.on_failure(trial, error, is_refused)
            case Ended(result=OtherKernels(kernels)):
                self._kernels[trial.number] = kernels
                self._submit(trial)
            case Ended(result=Waiting() as waiting):
                trial.state = "waiting"
                trial.run_id = waiting.run_id
                trial.paused_at = waiting.step
                group.record.save_trial(trial)
            case Ended(result=result):
                group.on_result(trial, result)

    def _retry(self, job: PoolJob, trial: TrialRecord, reason: str) -> None:
        if self._pool.stopping:
            return
        self._deaths[trial.number] += 1
        deaths = self._deaths[trial.number]
        if deaths > self._group.settings.retries:
            self._group.on_failure(trial, f"It was lost {deaths} times without progress: {reason}.")
            return
        self._group.board.say(trial, f"was lost: {reason}. It goes on from its last checkpoint.")
        trial.state = "waiting"
        self._pool.submit(job, first=True)


@contextlib.contextmanager
def on_ray(plan: PlannedRuns, store: Store) -> Iterator[RayExecutor]:
    with Stop() as stop, open_capacity(plan, store) as capacity:
        yield RayExecutor(capacity, stop)
