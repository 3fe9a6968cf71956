"""A script's patches end with its run, unless its code can still run."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import orchestrator
from orchestrator.store.tracking.connection import open_store
from tests.workloads.script import launch

TRAINS = """
import argparse, h5py, keras, numpy as np, tensorflow as tf
from concurrent.futures import ThreadPoolExecutor

UNITS = 2
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
with ThreadPoolExecutor(1) as pool:
    x = pool.submit(np.ones, (8, 3), "float32").result()
rows = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).map(lambda x, y: (x + tf.random.normal([3]), y))
model = keras.Sequential([keras.layers.Dense(UNITS), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(rows.batch(4), epochs=parser.parse_args().epochs, verbose=0)
"""
DRAWS_LATE = """
import atexit, threading, numpy as np, tensorflow as tf

def draw():
    noise = tf.data.Dataset.range(1).map(lambda _: tf.random.normal([]))
    print(np.random.default_rng().random(), *[float(value) for value in noise])
"""
ENDINGS = {
    "exit handler": "atexit.register(draw)",
    "thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
}


def attributes():
    """Return what the modules and classes that a script's run patches have now."""
    import argparse
    import atexit
    import multiprocessing.pool
    import multiprocessing.spawn
    import runpy
    import subprocess
    import threading
    from concurrent.futures import ThreadPoolExecutor
    from importlib.machinery import SourceFileLoader

    import h5py
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tensorflow.python.framework import config, random_seed
    from tensorflow.python.ops import gen_math_ops, gen_random_ops

    owners = [argparse.ArgumentParser, atexit, multiprocessing.pool.Pool, multiprocessing.spawn, runpy, os]
    owners += [subprocess, threading.Thread, ThreadPoolExecutor, SourceFileLoader, h5py.File]
    owners += [np.random, np.random.bit_generator, keras.Model, keras.layers.RNN, tf.data.Dataset, tf.io]
    owners += [tf.nn.experimental, random_seed, gen_math_ops, gen_random_ops, context.context()]
    found = {"seed": context.global_seed(), "determinism": config.is_op_determinism_enabled()}
    for owner in owners:
        found |= {f"{owner}.{name}": value for name, value in vars(owner).items() if callable(value)}
    return found


def changed(before):
    now = attributes()
    return sorted(name for name in {*before, *now} if before.get(name) is not now.get(name))


def run_here(*arguments):
    """Run a command in this process, and then print the attributes that it has left changed."""
    from orchestrator.cli.main import dispatch

    os.environ.setdefault("PYTHONHASHSEED", "0")
    before = attributes()
    status = dispatch(list(arguments))
    print("RESULT", json.dumps(changed(before)))
    sys.exit(status)


def run_and_draw(ending):
    """Run a script, and then its function, as Python's exit or a thread of the script would."""
    from orchestrator.cli.main import dispatch

    os.environ.setdefault("PYTHONHASHSEED", "0")
    Path("late.py").write_text(DRAWS_LATE + ending)
    assert dispatch(["run", "seed=4", "late.py"]) == 0
    sys.modules["__main__"].draw()


@pytest.mark.slow
def test_the_libraries_are_as_they_were_after_a_script(workdir):
    open_store()
    (workdir / "train.py").write_text(TRAINS)
    overrides = ["script.args.epochs=1", "script.set.UNITS=3", "device.deterministic=true"]
    assert launch.result_of(launch._launch(workdir, run_here, "run", *overrides, "train.py")) == []


@pytest.mark.slow
def test_code_that_outlives_the_main_body_draws_what_it_would_within_it(workdir):
    open_store()
    within = launch._launch(workdir, run_and_draw, "draw()").stdout.splitlines()[0]
    for ending in ENDINGS.values():
        assert launch._launch(workdir, run_and_draw, ending).stdout.splitlines()[0] == within


def test_the_libraries_are_as_they_were_after_a_call_of_fit(workdir):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    before = attributes()
    assert orchestrator.fit(model, np.ones((4, 2)), np.ones(4), verbose=0).run.weights_sha256
    assert changed(before) == []
