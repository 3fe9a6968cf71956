"""Measure CPU time and peak memory at ten times the trials in a sweep, and the runs in a store.

    python -m benchmarks sweep_scale [--only trials|runs] [--trials 100] [--runs 500]

The sweeps have the real driver, search, record and parent run, and workers that answer at once, so that only
the sweep's own work counts. The stores hold copies of one real trial. Each figure comes from a new process.
"""

import argparse
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from benchmarks.stores import SMALL_SWEEP, multiply_a_trial
from orchestrator.config.schema import Config
from orchestrator.engine.callbacks.pruning import PruningReport
from orchestrator.jobs.matching import ended_trial
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.driver import RayExecutor
from orchestrator.jobs.sweeps.parent import open_sweep
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.pool import PoolJob, Started
from orchestrator.jobs.sweeps.session import Sweep
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.jobs.sweeps.worker import Asked, Ended
from orchestrator.runs.result import RunResult
from orchestrator.runtime.clock import TimeLedger
from orchestrator.runtime.placement.trials import Demand
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, runs_tagged
from orchestrator.store.tracking.tags import SETTINGS_HASH

KINDS = ("grid", "random", "asha", "tpe")
COMMANDS = (
    ["runs"],
    ["runs", "--sort", "score"],
    ["compare", "last"],
    ["compare", "last", "--html", "page.html"],
)


class InstantWorkers:
    """A pool and its capacity, in which each trial reports four random scores."""

    slots = 1
    running = 0
    stopping = False
    time_up = False

    def __init__(self) -> None:
        self.pool = self
        self._jobs = deque()
        self._is_pruned = False
        self._random = random.Random(0)

    @property
    def waiting(self) -> int:
        return len(self._jobs)

    @property
    def has_room(self) -> bool:
        return not self._jobs

    def place(self, request, _store, _threads) -> PoolJob:
        return PoolJob(request.number, Demand(1, 1, 0, None), print)

    def submit(self, job: PoolJob) -> None:
        self._jobs.append(job)

    def answer(self, _job: PoolJob, is_pruned: bool) -> None:
        self._is_pruned = is_pruned

    def events(self) -> Iterator[tuple]:
        job = self._jobs.popleft()
        yield job, Started()
        ending = None
        for step in range(1, 5):
            scores = {"val/accuracy": self._random.random()}
            yield job, Asked(PruningReport(step, 4, scores, "val/accuracy", True))
            if self._is_pruned:
                ending = "pruning"
                break
        yield job, Ended(RunResult("", "", scores, step, "val/accuracy", True, step, 0.0, "", ending))

    def close(self) -> None:
        self._jobs.clear()


def sweep_seconds(kind: str, trials: int) -> float:
    """Return the driver's CPU time for one trial."""
    rates = "tag(log,interval(1e-4,1e-1))"
    if kind == "grid":
        rates = "1e-3,3e-3"
    overrides = [f"search={kind}", f"optimizer.learning_rate={rates}", f"seed=range(0,{trials // 2})"]
    plan = SweepPlan.of(read_space(["+experiment=digits", *overrides, f"search.trials={trials}"], None), None)
    data = SharedData(open_store())
    fingerprints = data.prepare_all(plan.checked)
    with open_sweep(data.store, plan, fingerprints, overrides) as parent:
        sweep = Sweep(plan, parent, data, fingerprints, TimeLedger())
        assert sweep.search  # imports Optuna
        started = time.process_time()
        done = len(sweep.run(RayExecutor(InstantWorkers(), Stop())).trials)
    return (time.process_time() - started) / done


def matching_seconds() -> float:
    """Return the CPU time to find that a command has no run to continue, and that a trial has none either."""
    store = open_store()
    trial = JobSpec(Config(), parent=find_run(store, "last").id, number=-1)
    started = time.process_time()
    for _ in range(20):
        assert not runs_tagged(store, {SETTINGS_HASH: "new"}) and not ended_trial(store, trial)
    return (time.process_time() - started) / 20


def measure_call(call: str) -> str:
    """Call one of the functions above in a new process, and format its seconds and the peak memory."""
    done = run_command([sys.executable, "-c", f"import {__name__} as module; print(module.{call})"])
    return _formatted(float(done.output.split()[-1]), done.peak_bytes)


def measure_command(arguments: list[str]) -> str:
    done = run_command([*ORCHESTRATOR, *arguments])
    return _formatted(done.cpu_seconds, done.peak_bytes)


def _formatted(seconds: float, peak_bytes: int) -> str:
    return f"{1000 * seconds:8.1f} ms {peak_bytes / 1e6:5.0f} MB"


def more_trials(kinds: list[str], trials: int) -> None:
    for kind in kinds:
        figures = [measure_call(f"sweep_seconds({kind!r}, {size})") for size in (trials, 10 * trials)]
        print(f"a trial by {kind}".ljust(32), *figures, flush=True)


def more_runs(folder: Path, runs: int) -> None:
    run_command([*ORCHESTRATOR, "-m", *SMALL_SWEEP])
    columns = []
    for copies in (runs, 9 * runs):
        multiply_a_trial(folder, copies)
        columns.append([measure_call("matching_seconds()"), *map(measure_command, COMMANDS)])
    names = ["matching", *map(" ".join, COMMANDS)]
    for name, *figures in zip(names, *columns, strict=True):
        print(name.ljust(32), *figures)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=("trials", "runs"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--runs", type=int, default=500)


def main(options: argparse.Namespace) -> None:
    with scratch_folder() as folder:
        if options.only != "runs":
            more_trials(options.kinds, options.trials)
        if options.only != "trials":
            more_runs(folder, options.runs)
