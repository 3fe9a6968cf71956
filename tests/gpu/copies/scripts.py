"""The scripts of the speed benchmark, with narrow layers and few rows."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from orchestrator.cli.main import dispatch
from tests.gpu.copies.counting import BATCH_SIZE, Counts, Train, count_fit

SCRIPT = """
import json
import sys

from tests.gpu.copies import counting, scripts

counts = counting.count_engine(scripts.training(sys.argv[1], sys.argv[2] == "True"))
with open("counts.json", "w") as file:
    json.dump(counts, file)
"""


def dense():
    return _perceptron(7), _images


def small():
    return _perceptron(2), lambda rows: _images(rows) | {"validation_data": _image_arrays(4)}


def batch_hooks():
    return _perceptron(2), lambda rows: _images(rows) | {"callbacks": [keras.callbacks.TerminateOnNaN()]}


def cnn():
    return _convolutions(), _images


def random_map():
    def augment(image, label):
        return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.1), label

    def data(rows):
        pairs = tf.data.Dataset.from_tensor_slices(_image_arrays(rows)).shuffle(rows)
        return {"x": pairs.map(augment, tf.data.AUTOTUNE).batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE)}

    return _convolutions(), data


def py_dataset():
    class Batches(keras.utils.PyDataset):
        def __init__(self, rows):
            super().__init__()
            self.rows = rows

        def __len__(self):
            return self.rows // BATCH_SIZE

        def __getitem__(self, index):
            return _image_arrays(BATCH_SIZE)

    return _perceptron(1), lambda rows: {"x": Batches(rows)}


def lstm():
    return [layers.Embedding(20, 8), layers.LSTM(8)], _tokens


def embedding():
    return [layers.Embedding(20, 8), layers.GlobalAveragePooling1D()], _tokens


# Each gives a model's layers, and a function from a number of rows to the arguments of `fit`.
SCRIPTS = {
    make.__name__: make for make in (dense, small, batch_hooks, cnn, random_map, py_dataset, lstm, embedding)
}


def training(name: str, uses_xla: bool) -> Train:
    """Return a function that calls `fit` on the script's model."""
    body, arguments_for = SCRIPTS[name]()
    model = keras.Sequential([*body, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=uses_xla)
    return lambda steps: model.fit(**arguments_for(steps * BATCH_SIZE), verbose=0)


def count_peer(name: str, uses_xla: bool) -> Counts:
    return count_fit(training(name, uses_xla))


def count_ours(name: str, uses_xla: bool) -> dict[str, Counts]:
    """Count the script's steps under `run`."""
    Path("train.py").write_text(SCRIPT)
    settings = ["device=gpu", "resume=never", "checkpoint.every_seconds=null", f"trainer.jit={uses_xla}"]
    assert dispatch(["run", *settings, "train.py", name, str(uses_xla)]) == 0
    return json.loads(Path("counts.json").read_text())


def _perceptron(depth):
    return [layers.Flatten(), *(layers.Dense(8, "relu") for _ in range(depth))]


def _convolutions():
    body = []
    for _ in range(2):
        body += [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D()]
    return [*body, layers.Flatten(), layers.Dropout(0.5)]


def _images(rows):
    x, y = _image_arrays(rows)
    return {"x": x, "y": y, "batch_size": BATCH_SIZE}


def _image_arrays(rows):
    return np.ones((rows, 10, 10, 3), np.float32), np.arange(rows) % 10


def _tokens(rows):
    return {"x": np.ones((rows, 6), np.int64), "y": np.arange(rows) % 10, "batch_size": BATCH_SIZE}
