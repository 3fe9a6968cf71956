"""Compare ASHA with training the same 27 configs in full, on Fashion-MNIST.

    python -m benchmarks sweep_asha [--data FOLDER]

Both sweeps really run. What ASHA prunes depends on the order of the trials, so its decisions are also
replayed on the full curves in 100 other orders, one trial at a time.
"""

import argparse
import statistics

from benchmarks.arguments import FASHION_MNIST, resolved_path
from benchmarks.processes import scratch_folder
from orchestrator.config.placement import SearchSettings
from orchestrator.jobs.sweeps.search import open_search
from orchestrator.jobs.sweeps.session import SweepResult
from orchestrator.jobs.sweeps.sweep import start_sweep
from orchestrator.jobs.sweeps.trials import TrialRecord

TRAINING = ["+experiment=fashion_mnist", "model=mlp", "trainer.epochs=9", "trainer.batch_size=128"]
GRID = [
    "optimizer.learning_rate=1e-4,1e-3,1e-2",
    "model.hidden=[32],[128,64],[256,128]",
    "model.dropout=0,0.2,0.5",
]
ORDERS = 100
MOST_POINTS = 0.5
MOST_STEPS = 0.4


def best_score(trials: list[TrialRecord]) -> float:
    return max(trial.score for trial in trials if trial.state == "finished")


def against(full: list[TrialRecord], trials: list[TrialRecord]) -> tuple[float, float]:
    """Return the points of accuracy lost, and the share of the steps taken."""
    lost = 100 * (best_score(full) - best_score(trials))
    return lost, sum(trial.steps for trial in trials) / sum(trial.steps for trial in full)


def replayed(full: SweepResult, seed: int) -> list[TrialRecord]:
    search = open_search(SearchSettings("asha", seed=seed), full.space, [], full.objective)
    trials = []
    while choices := search.propose(len(trials)):
        curve = next(trial.evaluations for trial in full.trials if trial.choices == choices)
        trial = TrialRecord(len(trials), choices, "finished")
        for steps, score in curve:
            trial.steps = steps
            trial.evaluations.append((trial.steps, score))
            if search.should_prune(trial, full.objective) and trial.evaluations != curve:
                trial.state = "pruned"
                break
        trial.score = max(score for _, score in trial.evaluations)
        search.note_end(trial, full.objective)
        trials.append(trial)
    return trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=resolved_path, default=FASHION_MNIST)


def main(options: argparse.Namespace) -> None:
    overrides = [*TRAINING, *GRID, f"data.path={options.data}"]
    with scratch_folder():
        full = start_sweep([*overrides, "search=grid"])
        asha = start_sweep([*overrides, "search=asha"])
    print(f"in full: best validation accuracy {max(trial.score for trial in full.trials):.4f}")
    lost, share = against(full.trials, asha.trials)
    print(f"ASHA: {lost:.2f} points lower, with {share:.1%} of the steps")
    others = [against(full.trials, replayed(full, seed)) for seed in range(1, ORDERS + 1)]
    for name, values in zip(("points lower", "share of steps"), zip(*others, strict=True), strict=True):
        median = statistics.median(values)
        print(f"{ORDERS} other orders, {name}: median {median:.2f}, worst {max(values):.2f}")
    met = sum(lost <= MOST_POINTS and share <= MOST_STEPS for lost, share in others)
    print(f"{met} of them are within {MOST_POINTS} points with at most {MOST_STEPS:.0%} of the steps")
