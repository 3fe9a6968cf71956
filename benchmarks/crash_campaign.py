"""Kill runs at random moments, and compare what they end as with runs that were never interrupted.

    python benchmarks/crash_campaign.py [--kills 100] [--seed 0]

Each command is a fork of this process, which has imported the libraries but started none. So the kills fall
in the program's own work, from creating the store to the last message, and not in seconds of imports.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from orchestrator.cli.main import dispatch
from orchestrator.devices.quiet import import_tensorflow
from orchestrator.tracking.store import import_mlflow

COMMON = ["device.threads=1", "checkpoint.every_seconds=0.2", "trainer.log_every=10"]
TASKS = {
    "images": ["+experiment=digits", "model=cnn", "model.batch_norm=true", "trainer.epochs=8"],
    "regression": [
        "+experiment=regression",
        "data.path=rows.csv",
        "data.target=price",
        "schedule=plateau",
        "trainer.epochs=25",
    ],
    "chatbot": ["+experiment=chatbot", "data.limit=300", "model.width=32", "trainer.epochs=8"],
}
MOST_KILLS_A_RUN = 20


def command(folder: Path, overrides: list[str], kill_after_s: float | None = None) -> tuple[bool, float]:
    """Returns whether it was killed, and the CPU seconds that it used. Those, unlike the clock, do not depend
    on what else the machine is doing."""
    pid = os.fork()
    if not pid:
        status = 70
        try:
            os.setsid()
            os.chdir(folder)
            log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            status = dispatch([*overrides, *COMMON])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    process, used = psutil.Process(pid), 0.0
    while process.status() != psutil.STATUS_ZOMBIE:
        used = sum(process.cpu_times()[:2])
        if kill_after_s is not None and used >= kill_after_s:
            process.kill()
        time.sleep(0.005)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"exit status {status}:\n{(folder / 'log.txt').read_text()}")
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, 0)
        sys.exit(f"a process of group {pid} was left behind")
    return status != 0, used


def query(folder: Path, sql: str) -> list[tuple]:
    if not (folder / "mlflow.db").exists():
        return []
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return database.execute(sql).fetchall()


def record(folder: Path) -> dict[str, list[tuple]]:
    learned = "key LIKE 'train/%' OR key LIKE 'val/%' OR key LIKE 'test/%'"
    return {
        "runs": query(folder, "SELECT status FROM runs"),
        "weights": query(folder, "SELECT value FROM tags WHERE key = 'weights_sha256'"),
        "curves": query(folder, f"SELECT key, step, value FROM metrics WHERE {learned} ORDER BY key, step"),
        "doubled": query(folder, "SELECT key, step FROM metrics GROUP BY key, step HAVING count(*) > 1"),
    }


def phase(folder: Path, log_before: int) -> str:
    """Where a killed command had got to."""
    log = (folder / "log.txt").read_bytes()[log_before:].decode()
    if not (folder / "mlflow.db").exists():
        return "creating the store"
    if not query(folder, "SELECT 1 FROM runs"):
        return "preparing data"
    if "Training" not in log:
        return "building, restoring or compiling"
    last = log.splitlines()[-1]
    return (
        "finishing" if last.startswith("epoch") and "left" not in last else "training, evaluating or saving"
    )


def new_folder(root: Path) -> Path:
    folder, numbers = Path(tempfile.mkdtemp(dir=root)), random.Random(0)
    sizes = [numbers.uniform(20, 200) for _ in range(3000)]
    rows = (
        f"{size:.1f},{'가나다'[index % 3]},{size * (1 + index % 3) + numbers.gauss(0, 9):.1f}\n"
        for index, size in enumerate(sizes)
    )
    (folder / "rows.csv").write_text("size,area,price\n" + "".join(rows), encoding="utf-8")
    (folder / "log.txt").touch()
    return folder


def campaign(root: Path, wanted_kills: int, moments: random.Random) -> None:
    references = {}
    for name, overrides in TASKS.items():
        folder = new_folder(root)
        seconds = command(folder, overrides)[1]
        references[name] = record(folder), seconds
        assert references[name][0]["weights"] and references[name][0]["curves"]
    kills, runs = Counter(), Counter()
    for name in itertools.cycle(TASKS):
        if kills.total() >= wanted_kills:
            break
        (reference, seconds), folder = references[name], new_folder(root)
        for attempt in itertools.count():
            may_kill = attempt < MOST_KILLS_A_RUN and kills.total() < wanted_kills
            log_before = (folder / "log.txt").stat().st_size
            # Within half of a whole command, so that a run takes several and its end is reached too.
            moment = moments.uniform(0, seconds / 2)
            killed, _ = command(folder, TASKS[name], moment if may_kill else None)
            if killed:
                kills[phase(folder, log_before)] += 1
            if not killed or record(folder)["runs"] == [("FINISHED",)]:
                break
        if differing := [part for part, value in record(folder).items() if value != reference[part]]:
            sys.exit(f"{name} differs in {', '.join(differing)}:\n{(folder / 'log.txt').read_text()}")
        runs[name] += 1
        print(f"{name}: identical; {kills.total()} kills so far", flush=True)
    print(
        f"{kills.total()} kills: {dict(kills)}\n"
        f"{runs.total()} runs, each identical to its reference: {dict(runs)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    import_tensorflow()
    import_mlflow()
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    import orchestrator.run.execute  # noqa: F401

    with tempfile.TemporaryDirectory() as scratch:
        campaign(Path(scratch), options.kills, random.Random(options.seed))
