"""A user's code with everything that could make the bits depend on the number of workers."""

import os
import signal  # noqa: F401 - for the faults
from pathlib import Path

import keras
import numpy as np
import psutil
import tensorflow as tf

import orchestrator


class Net(keras.Model):
    def __init__(self, outputs, vocabulary_size):
        super().__init__()
        self.embed = keras.layers.Embedding(vocabulary_size, 8)
        self.drop, self.norm = keras.layers.Dropout(0.3), keras.layers.BatchNormalization()
        self.out = keras.layers.Dense(outputs, dtype="float32")

    def call(self, tokens, training=False):
        # Over the padding too, so the width of a batch matters.
        mean = keras.ops.mean(self.drop(self.embed(tokens), training=training), axis=1)
        return self.out(self.norm(mean, training=training))


def blank_words(batch, generator):
    if Path("bad-transform").exists() and psutil.Process().name().startswith("ray::"):
        raise ValueError("no such word")
    keeps = generator.random(batch["text_0"].shape) > 0.1
    return batch | {"text_0": np.where(keeps, batch["text_0"], 1).astype(np.int32)}


def followers():
    return [
        each for each in psutil.Process().children(recursive=True) if each.name().startswith("ray::Follower")
    ]


def hook(evaluation):
    """It changes a weight, which only the chief sees it do."""
    kernel = evaluation.task.model.out.kernel
    kernel.assign(kernel * 0.9)
    fault = Path("fault.txt")
    if evaluation.step == 12 and (line := fault.read_text()):
        fault.write_text("")
        exec(line, globals() | {"os": os})


class Checked(orchestrator.Task):
    def measure(self, batch, seed, training):
        output = self.model(self.inputs(batch), training=training)
        with tf.control_dependencies([tf.debugging.assert_less(batch["target"], 9, message="a nine")]):
            return {"loss": tf.reduce_mean(tf.square(output))}


def nine_on_followers(batch, generator):
    return batch | {"target": np.full_like(batch["target"], 9 * psutil.Process().name().startswith("ray::"))}
