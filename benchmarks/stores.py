"""Read and fill the `mlflow.db` of a working folder, through SQLite alone."""

import random
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

# The sweep whose trials `multiply_a_trial` copies.
SMALL_SWEEP = [
    "+experiment=digits",
    "trainer.epochs=2",
    "trainer.log_every=45",
    "seed=0,1",
    "search.parallel=1",
]
_OUTCOME = ("steps", "best_step", "best_score", "pruned", "descends_at_step", "not_bit_exact")
_LEARNED = " AND ".join(f"key NOT LIKE '{name}/%'" for name in ("time", "throughput", "system", "sweep"))


def query(folder: Path, sql: str, *parameters: object) -> list[tuple]:
    if not (folder / "mlflow.db").exists():
        return []
    with closing(sqlite3.connect(folder / "mlflow.db", timeout=60)) as database:
        return database.execute(sql, parameters).fetchall()


def trial_numbers(folder: Path) -> dict[str, str]:
    """Return the number of each trial, fold and member of a population, by its run's id."""
    return dict(query(folder, "SELECT run_uuid, value FROM tags WHERE key = 'orchestrator.trial'"))


def record(folder: Path) -> dict[str, list]:
    """Return what every run in the folder has learned, in a form that compares with another folder's."""
    numbers = trial_numbers(folder)

    def rows(columns: str, source: str) -> list:
        found = query(folder, f"SELECT run_uuid, {columns} FROM {source}")
        return sorted((numbers.get(run, ""), *values) for run, *values in found)

    return {
        "runs": rows("status", "runs"),
        "weights": rows("value", "tags WHERE key = 'weights_sha256'"),
        "tags": rows("key, value", f"tags WHERE key IN {_OUTCOME}"),
        "curves": rows("key, step, value", f"metrics WHERE {_LEARNED}"),
        "steps logged twice": rows("key, step", "metrics GROUP BY run_uuid, key, step HAVING count(*) > 1"),
    }


def multiply_a_trial(folder: Path, copies: int) -> None:
    """Copy a trial with its params, tags and curves. Each copy gets its own learning rate and score."""
    generator = random.Random(0)
    with closing(sqlite3.connect(folder / "mlflow.db")) as database, database:
        (trial,) = database.execute("SELECT run_uuid FROM tags WHERE key = 'mlflow.parentRunId'").fetchone()
        for _ in range(copies):
            copy = uuid.uuid4().hex
            for table in ("runs", "params", "tags", "latest_metrics", "metrics"):
                names = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
                names[names.index("run_uuid")] = "?"
                sql = f"INSERT INTO {table} SELECT {', '.join(names)} FROM {table} WHERE run_uuid = ?"
                database.execute(sql, (copy, trial))
            changes = (
                ("params", "optimizer.learning_rate", 10 ** generator.uniform(-4, -1)),
                ("tags", "best_score", generator.random()),
            )
            for table, key, value in changes:
                sql = f"UPDATE {table} SET value = ? WHERE run_uuid = ? AND key = ?"
                database.execute(sql, (str(value), copy, key))
