"""Measure the CPU time of `runs` and `compare` on a store of 5,000 runs, as whole commands.

    python -m benchmarks listing

One real sweep is trained, and one of its trials is copied with its params, tags and curves. The yardstick
is MLflow's own client reading the same runs.
"""

import argparse
import statistics
import sys

from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from benchmarks.stores import SMALL_SWEEP, multiply_a_trial

RUNS = 5000
COMMANDS = (
    ["runs"],
    ["runs", "--sort", "score"],
    ["runs", "--json"],
    ["compare", "last"],
    ["compare", "last", "--html", "page.html"],
)
MLFLOW = f"""
import os; os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
assert len(mlflow.MlflowClient("sqlite:///mlflow.db").search_runs(["1"], max_results={2 * RUNS})) > {RUNS}
"""


def main(_options: argparse.Namespace) -> None:
    with scratch_folder() as folder:
        run_command([*ORCHESTRATOR, "-m", *SMALL_SWEEP])
        multiply_a_trial(folder, RUNS)
        yardstick = run_command([sys.executable, "-c", MLFLOW]).cpu_seconds
        print(f"{'MLflow, search_runs':<34}{yardstick:6.1f} s")
        for command in COMMANDS:
            seconds = statistics.median(run_command([*ORCHESTRATOR, *command]).cpu_seconds for _ in range(3))
            print(f"{' '.join(command):<34}{seconds:6.1f} s  {yardstick / seconds:5.1f}x")
