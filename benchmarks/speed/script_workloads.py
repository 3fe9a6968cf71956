"""The plain Keras scripts of `run_speed.py`: `python script_workloads.py NAME DATA`.

Each epoch waits for a line of input. The seconds from its start to the next one's are printed.
"""

import sys
import tarfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

rng = np.random.default_rng(0)


def cifar():
    with tarfile.open(Path(sys.argv[2], "cifar10-sample.tar.gz")) as archive:
        files = [member for member in archive if member.isfile() and "train/" in member.name]
        images = np.stack([Image.open(archive.extractfile(file)).convert("RGB") for file in files])
    labels = np.unique([Path(file.name).parent.name for file in files], return_inverse=True)[1]
    order = rng.permutation(len(files))
    return images[order].astype("float32") / 255, labels[order]


def perceptron(*widths):
    return [layers.Flatten(), *(layers.Dense(width, "relu") for width in widths)]


def convolutions():
    blocks = ([layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()] for filters in (32, 64))
    return [*(layer for block in blocks for layer in block), layers.Flatten(), layers.Dropout(0.5)]


def dense():
    x, y = cifar()
    return perceptron(512, 256, 256, 128, 128, 64, 64), {"x": x, "y": y}


def small():
    x = rng.normal(size=(48_000, 64)).astype("float32")
    return perceptron(128, 64), {"x": x, "y": x[:, :10].argmax(axis=1), "validation_split": 0.1}


def batch_hooks():
    body, arguments = small()
    return body, arguments | {
        "steps_per_epoch": 600,
        "batch_size": 32,
        "callbacks": [keras.callbacks.TerminateOnNaN()],
    }


def cnn():
    x, y = cifar()
    return convolutions(), {"x": x[:2560], "y": y[:2560], "batch_size": 64}


def random_map():
    def augment(image, label):
        return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.1), label

    x, y = cifar()
    pairs = tf.data.Dataset.from_tensor_slices((x[:2560], y[:2560])).shuffle(1000)
    return convolutions(), {"x": pairs.map(augment, tf.data.AUTOTUNE).batch(64).prefetch(tf.data.AUTOTUNE)}


def py_dataset():
    x, y = cifar()

    class Noisy(keras.utils.PyDataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            rows = slice(32 * index, 32 * index + 32)
            return x[rows] + rng.normal(0, 0.05, x[rows].shape).astype("float32"), y[rows]

    return perceptron(256), {"x": Noisy()}


def lstm():
    tokens = rng.integers(2000, size=(1920, 40))
    return [layers.Embedding(2000, 64), layers.LSTM(64)], {"x": tokens, "y": tokens[:, -1] % 10}


def embedding(used=10_000):
    tokens = rng.permutation(300_000)[rng.integers(used, size=(320, 200))]
    body = [layers.Embedding(300_000, 64), layers.GlobalAveragePooling1D()]
    return body, {"x": tokens, "y": tokens[:, -1] % 10}


def full_embedding():
    return embedding(used=300_000)


class Turns(keras.callbacks.Callback):
    started = None

    def on_epoch_begin(self, epoch, logs=None):
        if self.started:
            print("TURN", time.perf_counter() - self.started, self.loss, flush=True)
        self.model.stop_training = not sys.stdin.readline()
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.loss = logs["loss"]


body, arguments = globals()[sys.argv[1]]()
model = keras.Sequential([*body, layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(**arguments | {"callbacks": [*arguments.get("callbacks", []), Turns()]}, epochs=30, verbose=2)
