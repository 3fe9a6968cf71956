"""Compare population-based training with random search and ASHA at equal steps, on Fashion-MNIST.

    python -m benchmarks sweep_pbt [--data FOLDER] [--seeds N] [--rows N] [--epochs N]

Each gets the steps of `members` whole runs, and for a seed all three start from the same draws. ASHA runs one
trial at a time, and only the trials that have ended within those steps count.
"""

import argparse
import itertools
import statistics

from benchmarks.arguments import FASHION_MNIST, resolved_path
from benchmarks.processes import scratch_folder
from orchestrator.jobs.sweeps.session import SweepResult
from orchestrator.jobs.sweeps.sweep import resume_sweep, start_sweep
from orchestrator.jobs.sweeps.trials import TrialRecord, best_trial

TRAINING = [
    "+experiment=fashion_mnist",
    "model=mlp",
    "model.hidden=[64]",
    "schedule=constant",
    "trainer.batch_size=64",
    "trainer.patience=null",
    "trainer.jit=false",
    "device=cpu",
    "device.threads=1",
]
SPACE = ["optimizer.learning_rate=tag(log,interval(1e-4,1e-1))", "model.dropout=interval(0.01,0.6)"]


def steps_of(trials: list[TrialRecord]) -> int:
    return sum(trial.steps - trial.since for trial in trials)


def asha_within(budget: int, overrides: list[str], members: int) -> tuple[SweepResult, list[TrialRecord]]:
    sweep = start_sweep([*overrides, "search=asha", "search.parallel=1", f"search.trials={5 * members // 2}"])
    while steps_of(sweep.trials) < budget:
        more = f"search.trials={len(sweep.trials) + members}"
        sweep = resume_sweep(sweep.store, sweep.store.get_run(sweep.id), [more])
    spent = itertools.accumulate(trial.steps for trial in sweep.trials)
    return sweep, [trial for trial, steps in zip(sweep.trials, spent, strict=True) if steps <= budget]


def scores(name: str, seed: int, sweep: SweepResult, trials: list[TrialRecord]) -> tuple[float, float]:
    """Print and return the validation and test accuracy of the run that the search would choose."""
    best = best_trial(trials, sweep.objective)
    test = sweep.store.get_run(best.run_id).metrics["test/accuracy"]
    work = f"{len(trials)} runs, {steps_of(trials):,} steps"
    print(f"seed {seed}, {name}: validation {best.score:.4f}, test {test:.4f} ({work})", flush=True)
    return best.score, test


def contest(seed: int, overrides: list[str], members: int, rounds: int) -> dict[str, tuple[float, float]]:
    overrides = [*overrides, f"seed={seed}", f"search.seed={seed}"]
    sized = [*overrides, f"search.trials={members}"]
    population = start_sweep([*sized, "search=pbt", f"search.rounds={rounds}"])
    found = {"PBT": scores("PBT", seed, population, population.trials)}
    drawn = start_sweep([*sized, "search=random"])
    found["random"] = scores("random", seed, drawn, drawn.trials)
    found["ASHA"] = scores("ASHA", seed, *asha_within(steps_of(drawn.trials), overrides, members))
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=resolved_path, default=FASHION_MNIST)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--members", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)


def main(options: argparse.Namespace) -> None:
    sizes = [f"data.path={options.data}", f"data.limit={options.rows}", f"trainer.epochs={options.epochs}"]
    overrides = [*TRAINING, *SPACE, *sizes]
    with scratch_folder():
        results = [contest(seed, overrides, options.members, options.rounds) for seed in range(options.seeds)]
    for name in results[0]:
        validation = statistics.fmean(result[name][0] for result in results)
        test = statistics.fmean(result[name][1] for result in results)
        print(f"{name}: mean validation {validation:.4f}, mean test {test:.4f}")
