"""Time `+experiment=digits` as a whole command, against a plain `fit` script that trains the same.

    python -m benchmarks start_up [--rounds 5]

The two take turns. Ours runs first in an empty folder, where it makes its store, and then there again.
"""

import argparse
import sys

import numpy as np

from benchmarks.figures import processor, spread
from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from orchestrator.config.compose import compose

PLAIN = """
import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=300, random_state=0)
hidden = [[keras.layers.Dense(units, "relu"), keras.layers.Dropout({dropout})] for units in {hidden}]
model = keras.Sequential([*sum(hidden, []), keras.layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(x / 16, y, {batch_size}, epochs={epochs}, validation_split=0.2, verbose=2)
model.evaluate(x_test / 16, y_test, verbose=2)
"""
EXPERIMENT = "+experiment=digits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)


def main(options: argparse.Namespace) -> None:
    config = compose([EXPERIMENT])
    plain = [sys.executable, "-c", PLAIN.format(**config.model, **vars(config.trainer))]
    ours = [*ORCHESTRATOR, EXPERIMENT]
    rounds = []
    for _ in range(options.rounds):
        with scratch_folder():
            rounds.append([run_command(command).seconds for command in (ours, plain, ours)])
    first, fit, again = np.array(rounds).T
    print(f"{processor()}\nplain fit: {spread(fit, '.1f')} s")
    for name, seconds in (("in an empty folder", first), ("again", again)):
        print(f"ours {name}: {spread(seconds, '.1f')} s, quicker by {spread(fit / seconds, '.2f')}")
