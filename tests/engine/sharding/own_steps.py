"""Train tasks with steps of their own on two replicas, and write what came of each to the JSON file named.

It needs a new process, because TensorFlow can be given two logical CPUs only before it starts.
"""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import keras
import tensorflow as tf

import orchestrator
from orchestrator.errors import Stopped, UserError

RUN = [
    "+experiment=digits",
    "data.limit=80",
    "trainer.epochs=2",
    "device=cpu",
    "device.cpu_replicas=2",
    f"task._target_={__name__}.OwnStep",
    f"model._target_={__name__}.net",
]


def net(outputs, is_noisy=False):
    """It has no Input, so its first step builds it."""
    layers = [keras.layers.Flatten(), keras.layers.Dense(8), keras.layers.BatchNormalization()]
    if is_noisy:
        layers.insert(1, keras.layers.Dropout(0.5))
    return keras.Sequential([*layers, keras.layers.Dense(outputs)])


class OwnStep(orchestrator.Task):
    def __init__(self, reduction="share", noise=0.0):
        self.reduction = reduction
        self.noise = noise

    def train_step(self, batch, seed):
        images = self.inputs(batch)
        if self.noise:
            images += tf.random.normal(tf.shape(images), stddev=self.noise)
        with tf.GradientTape() as tape:
            logits = self.model(images, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["target"], logits)
            loss = REDUCTIONS[self.reduction](losses)
        variables = self.model.trainable_variables
        self.optimizers["optimizer"].apply_gradients(
            zip(tape.gradient(loss, variables), variables, strict=True)
        )
        return {"loss": loss, "mean": tf.reduce_mean(losses)}


REDUCTIONS = {
    "share": tf.nn.compute_average_loss,
    "fixed": lambda losses: tf.nn.compute_average_loss(losses, global_batch_size=32),
    "mean": tf.reduce_mean,
    "divided_twice": lambda losses: tf.nn.scale_regularization_loss(tf.nn.compute_average_loss(losses)),
}
NOISY = ["model.is_noisy=true", "task.noise=0.3"]
CASES = {
    "fixed": ["task.reduction=fixed"],
    "mean": ["task.reduction=mean"],
    "noisy mean": [*NOISY, "task.reduction=mean"],
    "noisy, divided twice": [*NOISY, "task.reduction=divided_twice"],
}
METRICS = {}  # of the last run that finished


def stop_once(evaluation):
    if os.environ.pop("STOP_ONCE", None):
        os.kill(os.getpid(), signal.SIGTERM)


def outcome(*overrides):
    try:
        result = orchestrator.train([*RUN, *overrides])
    except UserError as error:
        return f"refused: {error}"
    except Stopped:
        return "stopped"
    METRICS.update(result.metrics)
    return result.weights_sha256


def main(file):
    results = {name: outcome(*overrides) for name, overrides in CASES.items()}
    with mock.patch("orchestrator.workloads.configured.assembly.compare_with_one_device", return_value=[]):
        results["unchecked"] = outcome(*NOISY)
    os.environ["STOP_ONCE"] = "1"
    hook = f"hooks=[{__name__}.stop_once]"
    results["stopped, then resumed"] = [outcome(*NOISY, hook), outcome(*NOISY, hook)]
    results["logged"] = METRICS
    Path(file).write_text(json.dumps(results))
