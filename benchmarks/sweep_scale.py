"""CPU time and peak memory at ten times the trials in a sweep, and at ten times the runs in a store.

    python benchmarks/sweep_scale.py [--only trials|runs] [--trials 100] [--runs 500]

The sweeps have the real driver, search, record and parent run, and workers that answer at once, so that only
the sweep's own work counts. The stores hold copies of one real trial. Each figure comes from a new process.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from listing import SWEEP, multiply_a_trial

from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.run.result import RunResult
from orchestrator.run.train import Trial, ended_trial
from orchestrator.sweeps.data import SharedData
from orchestrator.sweeps.parent import open_parent
from orchestrator.sweeps.placement import Demand
from orchestrator.sweeps.plan import SweepPlan
from orchestrator.sweeps.pool import PoolJob, Started
from orchestrator.sweeps.session import Sweep
from orchestrator.sweeps.space import read_space
from orchestrator.sweeps.worker import Asked, Ended
from orchestrator.tracking.lookup import find_run, runs_tagged
from orchestrator.tracking.session import open_store
from orchestrator.tracking.tags import SETTINGS_HASH
from orchestrator.training.callbacks.pruning import PruningReport
from orchestrator.training.stop import Stop

KINDS = ("grid", "random", "asha", "tpe")
COMMANDS = (
    ["runs"],
    ["runs", "--sort", "score"],
    ["compare", "last"],
    ["compare", "last", "--html", "page.html"],
)


class InstantWorkers:
    """A pool and its capacity, in which each trial reports four random scores."""

    slots, running, stopping, time_up = 1, 0, False, False

    def __init__(self) -> None:
        self.pool, self._jobs, self._is_pruned, self._random = self, deque(), False, random.Random(0)

    waiting = property(lambda self: len(self._jobs))
    has_room = property(lambda self: not self._jobs)

    def place(self, request, _store, _threads) -> PoolJob:
        return PoolJob(request.number, Demand(1, 1, 0, None), print)

    def submit(self, job: PoolJob) -> None:
        self._jobs.append(job)

    def answer(self, _job: PoolJob, is_pruned: bool) -> None:
        self._is_pruned = is_pruned

    def events(self) -> Iterator[tuple]:
        job = self._jobs.popleft()
        yield job, Started()
        for step in range(1, 5):
            scores = {"val/accuracy": self._random.random()}
            yield job, Asked(PruningReport(step, 4, scores, "val/accuracy", True))
            if self._is_pruned:
                break
        ending = "pruning" if self._is_pruned else None
        yield job, Ended(RunResult("", "", scores, step, "val/accuracy", True, step, 0.0, "", ending))

    def close(self) -> None:
        self._jobs.clear()


def sweep_seconds(kind: str, trials: str) -> float:
    """Of one trial."""
    rates = "1e-3,3e-3" if kind == "grid" else "tag(log,interval(1e-4,1e-1))"
    overrides = [f"search={kind}", f"optimizer.learning_rate={rates}", f"seed=range(0,{int(trials) // 2})"]
    plan = SweepPlan.of(read_space(["+experiment=digits", *overrides, f"search.trials={trials}"], None), None)
    data = SharedData(open_store())
    fingerprints = data.prepare_all(plan.checked)
    parent = open_parent(data.store, plan, fingerprints, overrides)
    sweep = Sweep(plan, parent, data, InstantWorkers(), fingerprints, TimeLedger())
    sweep.search()  # imports Optuna
    started = time.process_time()
    done = len(sweep.run(Stop()).trials)
    return (time.process_time() - started) / done


def matching_seconds() -> float:
    """To find that a command has no run to continue, and that a trial has none either."""
    store = open_store()
    trial, started = Trial(find_run(store, "last").id, "new", ""), time.process_time()
    for _ in range(20):
        assert not runs_tagged(store, {SETTINGS_HASH: "new"}) and not ended_trial(store, trial)
    return (time.process_time() - started) / 20


def measured(*arguments: str) -> str:
    """The seconds that the process prints last, or else all of its CPU time; and its peak memory."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(text)
    seconds = float(text.split()[-1]) if "--part" in arguments else usage.ru_utime + usage.ru_stime
    return f"{1000 * seconds:8.1f} ms {usage.ru_maxrss / 1000:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=("trials", "runs"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--part", nargs="*", help=argparse.SUPPRESS)
    given, own = parser.parse_args(), [str(Path(__file__).resolve()), "--part"]
    if given.part is not None:
        print(sweep_seconds(*given.part) if given.part else matching_seconds())
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for kind in given.kinds if given.only != "runs" else ():
            figures = [measured(*own, kind, str(size)) for size in (given.trials, 10 * given.trials)]
            print(f"{f'a trial by {kind}':<32}", *figures, flush=True)
        if given.only == "trials":
            return
        measured("-m", "orchestrator", "-m", *SWEEP)
        jobs = {"matching": own} | {" ".join(words): ["-m", "orchestrator", *words] for words in COMMANDS}
        columns = []
        for more in (given.runs, 9 * given.runs):
            multiply_a_trial(Path("mlflow.db"), more)
            columns.append([measured(*arguments) for arguments in jobs.values()])
        for name, *figures in zip(jobs, *columns, strict=True):
            print(f"{name:<32}", *figures)


if __name__ == "__main__":
    main()
