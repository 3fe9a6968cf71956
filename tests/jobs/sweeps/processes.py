"""Run a sweep as a real process, and look at what it leaves."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, runs_tagged

# While a file named for its learning rate exists, a trial waits after its second epoch, and says where.
HOOK = """
import os, pathlib, time

def wait(evaluation):
    rate = float(next(iter(evaluation.task.optimizers.values())).learning_rate)
    hold = pathlib.Path(f"hold-{rate:.3f}")
    if evaluation.epoch == 2 and hold.exists():
        pathlib.Path(f"pid-{os.getpid()}").touch()
        while hold.exists():
            time.sleep(0.05)
"""
TINY = ["+experiment=digits", "data.limit=300", "trainer.epochs=3", "schedule=constant", "device=cpu"]
HELD = [*TINY, "hooks=[holding.wait]", "checkpoint.every_steps=4"]


def start(*arguments, **options):
    Path("holding.py").write_text(HOOK)
    command = [sys.executable, "-m", "orchestrator", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", **options
    )


def held_worker(driver):
    """The process of the next trial that reaches its hold."""
    deadline = time.monotonic() + 300
    while not (marks := list(Path().glob("pid-*"))):
        assert driver.poll() is None, driver.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    marks[0].unlink()
    return psutil.Process(int(marks[0].name.removeprefix("pid-")))


def trials_of_last_sweep(uri=None):
    store = open_store(uri)
    parent = find_run(store, "last")
    return parent, sorted(runs_tagged(store, {tags.PARENT: parent.id}), key=lambda run: run.name)
