"""Small programs, put together at random, print and write under `run` what they do under Python.

Each seeds itself and shuffles no arrays. `ORCHESTRATOR_TEST_PROGRAMS` sets how many are tried.
"""

import os
import random
import textwrap

import pytest

from tests.workloads.script.launch import command, python

ARGUMENTS = {
    "none": ([], []),
    "a number": (["script.args.rate=0.05"], ["--rate", "0.05"]),
    "a switch and a text": (
        ["script.args.dropout=false", "script.args.version=1.10"],
        ["--no-dropout", "--version", "1.10"],
    ),
}
FILES = {
    "none": "",
    "settings": "y = y * json.load(open('settings.json'))['scale']",
    "a cache": "np.save('cache.npy', x * 2)\nx = np.load('cache.npy')",
}
PROCESSES = {
    "none": "",
    "a pool": "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
    "    x[:4] = pool.map(row, range(4))\n"
    "    print(len(set(pool.map(fresh, range(6), 1))), 'distinct')",
    "a spawned child": "with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
    "    x[0] = pool.apply(row, [7])",
    "threads": "with ThreadPoolExecutor(2) as pool:\n    x[:4] = list(pool.map(row, range(4)))",
    "a fork": "if (child := os.fork()) == 0:\n    os._exit(3)\nprint(os.waitpid(child, 0)[1])",
}
DATA = {
    "arrays": "data = dict(x=x, y=y, batch_size=8, validation_split=0.25)",
    "a shuffled dataset": "rows = tf.data.Dataset.from_tensor_slices((x, y))\n"
    "data = dict(x=rows.shuffle(20).batch(8), validation_data=rows.batch(16))",
    "a dataset of unknown length": "rows = tf.data.Dataset.from_tensor_slices((x, y))\n"
    "data = dict(x=rows.filter(lambda _, target: target > 0).batch(8), validation_data=(x, y))",
    "a repeated dataset": "rows = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)\n"
    "data = dict(x=rows.repeat(), steps_per_epoch=4, validation_data=rows, validation_steps=2)",
    "a generator": "def batches():\n"
    "    rng = np.random.default_rng(1)\n"
    "    while True:\n"
    "        chosen = rng.integers(len(x), size=8)\n"
    "        yield x[chosen], y[chosen]\n"
    "data = dict(x=batches(), steps_per_epoch=5, validation_data=(x, y))",
    "a PyDataset": "class Rows(keras.utils.PyDataset):\n"
    "    num_batches = 5\n"
    "    def __getitem__(self, index):\n"
    "        return x[index::5], y[index::5]\n"
    "data = dict(x=Rows(), validation_data=Rows())",
}
OPTIMIZERS = ["SGD(options.rate, momentum=0.9)", "Adam(options.rate)", "AdamW(options.rate, use_ema=True)"]
CALLBACKS = [
    "LearningRateScheduler(lambda epoch, rate: rate * 0.8)",
    "ReduceLROnPlateau(patience=1, min_delta=1)",
    "EarlyStopping(patience=1, min_delta=1, restore_best_weights=True)",
    "CSVLogger('history.csv', append=True)",
    "ModelCheckpoint('best.weights.h5', save_best_only=True, save_weights_only=True)",
    "BackupAndRestore('backup')",
    "LambdaCallback(on_train_batch_end=lambda batch, logs: print(batch, logs))",
    "LambdaCallback(on_epoch_end=lambda *_: print(model.predict(x[:1], verbose=0), random.random()))",
]
PROGRAM = """
import argparse, json, multiprocessing, os, random
from concurrent.futures import ThreadPoolExecutor
import numpy as np

def row(number):
    return np.random.default_rng(number).normal(size=3)

def fresh(_):
    return np.random.default_rng().random()

if __name__ == "__main__":
    import keras, tensorflow as tf
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float, default=0.01)
    parser.add_argument("--no-dropout", dest="dropout", action="store_false")
    parser.add_argument("--dropout", action="store_true")
    parser.add_argument("--version", default="1")
    options = parser.parse_args()
    print(options)
    keras.utils.set_random_seed({seed})
    x = np.random.normal(size=(44, 3)).astype("float32")
    y = x.sum(axis=1)
{parts}
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3 * options.dropout), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([3]), *layers])
    model.compile(keras.optimizers.{optimizer}, "mse", metrics=["mae"], steps_per_execution={steps})
    callbacks = [{callbacks}]
    print(model.fit(**data, epochs=3, shuffle=False, verbose=0, callbacks=callbacks).history)
    if {trains_twice}:
        data = dict(x=x, y=y, validation_split=0.5)
        print(model.fit(**data, epochs=2, shuffle=False, verbose=0, callbacks=callbacks).history)
    if os.path.exists("best.weights.h5"):
        model.load_weights("best.weights.h5")
    print([each.tolist() for each in model.get_weights()], model.evaluate(x, y, verbose=0))
    print(random.random(), np.random.rand(), float(tf.random.normal([])))
"""


def program(number):
    """Return the source, and its arguments as overrides and as flags. Every part is in the first six."""
    rng = random.Random(number)

    def pick(parts):
        choices = list(parts.values() if isinstance(parts, dict) else parts)
        return choices[number % len(choices)] if number < 6 else rng.choice(choices)

    callbacks = dict.fromkeys([pick(CALLBACKS), pick(CALLBACKS[::-1]), *rng.sample(CALLBACKS, 2)])
    source = PROGRAM.format(
        seed=number,
        parts=textwrap.indent("\n".join([pick(FILES), pick(PROCESSES), pick(DATA)]), "    "),
        optimizer=rng.choice(OPTIMIZERS),
        steps=rng.choice([1, 1, 3]),
        callbacks=", ".join(f"keras.callbacks.{callback}" for callback in callbacks),
        trains_twice=rng.random() < 0.5,
    )
    return source, *pick(ARGUMENTS)


def outputs(folder):
    names = {path.name for path in folder.iterdir()} - {"__pycache__"}
    return names, [file.read_text() for file in folder.glob("*.csv")]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(int(os.environ.get("ORCHESTRATOR_TEST_PROGRAMS", "8"))))
def test_a_program_gives_what_it_gives_under_python(number, workdir):
    source, overrides, flags = program(number)
    for name in ("python", "run"):
        (workdir / name).mkdir()
        (workdir / name / "program.py").write_text(source)
        (workdir / name / "settings.json").write_text('{"scale": 2}')
    expected = python(workdir / "python", "program.py", *flags)
    assert expected.returncode == 0, expected.stderr
    settings = ["trainer.fast_paths=false", f"tracking.uri={workdir / 'mlflow.db'}", *overrides]
    found = command(workdir / "run", "run", *settings, "program.py")
    assert found.returncode == 0, found.stderr
    assert found.stdout == expected.stdout
    assert outputs(workdir / "run") == outputs(workdir / "python")
