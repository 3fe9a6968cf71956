"""How long `runs` and `compare` take on a store of 5,000 runs, as whole commands, in CPU time.

    python benchmarks/listing.py

One real sweep is trained, and one of its trials is copied with its params, tags and curves. The yardstick
is MLflow's own client reading the same runs.
"""

import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

RUNS = 5000
SWEEP = ["+experiment=digits", "trainer.epochs=2", "trainer.log_every=45", "seed=0,1", "search.parallel=1"]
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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _seconds(["-m", "orchestrator", "-m", *SWEEP], folder)
        multiply_a_trial(Path(folder, "mlflow.db"), RUNS)
        yardstick = _seconds(["-c", MLFLOW], folder)
        print(f"{'MLflow, search_runs':<34}{yardstick:6.1f} s")
        for command in COMMANDS:
            seconds = statistics.median(_seconds(["-m", "orchestrator", *command], folder) for _ in range(3))
            print(f"{' '.join(command):<34}{seconds:6.1f} s  {yardstick / seconds:5.1f}x")


def _seconds(arguments: list[str], folder: str) -> float:
    start = _children_cpu_seconds()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return _children_cpu_seconds() - start


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def multiply_a_trial(file: Path, copies: int) -> None:
    generator = random.Random(0)
    with closing(sqlite3.connect(file)) as database, database:
        (trial,) = database.execute("SELECT run_uuid FROM tags WHERE key = 'mlflow.parentRunId'").fetchone()
        for _ in range(copies):
            copy = uuid.uuid4().hex
            for table in ("runs", "params", "tags", "latest_metrics", "metrics"):
                names = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
                values = ", ".join("?" if name == "run_uuid" else name for name in names)
                database.execute(
                    f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_uuid = ?", (copy, trial)
                )
            changes = (
                ("params", "optimizer.learning_rate", 10 ** generator.uniform(-4, -1)),
                ("tags", "best_score", generator.random()),
            )
            for table, key, value in changes:
                database.execute(
                    f"UPDATE {table} SET value = ? WHERE run_uuid = ? AND key = ?", (str(value), copy, key)
                )


if __name__ == "__main__":
    main()
