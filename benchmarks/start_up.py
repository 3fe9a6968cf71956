"""`+experiment=digits` as a whole command, against a plain `fit` script that does the same training.

    python benchmarks/start_up.py [--rounds 5]

The two take turns. Ours runs first in an empty folder, where it makes its store, and then there again.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np
from figures import processor, spread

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
OURS = ["-m", "orchestrator", "+experiment=digits"]


def seconds_of(arguments: list[str], folder: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    config = compose(OURS[2:])
    plain = ["-c", PLAIN.format(**config.model, **vars(config.trainer))]
    rounds = []
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append([seconds_of(arguments, folder) for arguments in (OURS, plain, OURS)])
    first, fit, again = np.array(rounds).T
    print(f"{processor()}\nplain fit: {spread(fit, '.1f')} s")
    for name, ours in (("in an empty folder", first), ("again", again)):
        print(f"ours {name}: {spread(ours, '.1f')} s, quicker by {spread(fit / ours, '.2f')}")


if __name__ == "__main__":
    main()
