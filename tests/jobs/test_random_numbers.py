"""Runs whose own code draws from `tf.random` or from the global generators."""

import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.errors import UserError
from tests.runs import assert_same_run, run_ids

SEED = tf.TensorSpec([2], tf.int32)
RUN = ["+experiment=digits", "data.limit=100", "trainer.epochs=3", "checkpoint.every_steps=4"]
SOURCE = """
import random

import keras
import numpy as np
import tensorflow as tf


@tf.function
def masked(x):
    return tf.nn.dropout(x, 0.2)


class Jittery(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.scaled = keras.layers.Normalization(axis=None, mean=0.5, variance=0.1)
        self.scaled.build((None, 64))  # a resumed run traces a model with this layer twice
        self.head = keras.layers.Dense(outputs)

    def call(self, images):
        x = masked(tf.reshape(images, [-1, 64]))
        return self.head(self.scaled(x + tf.random.normal(tf.shape(x), stddev=0.5)))


class Sampled(Jittery):
    def call(self, images):
        classes = tf.random.uniform_candidate_sampler([[0]], 1, 1, False, 5).sampled_candidates
        return super().call(images) + tf.cast(classes, tf.float32)


def shake(evaluation):
    bias = evaluation.task.model.trainable_weights[-1]
    noise = tf.random.normal([]) + keras.random.normal([]) + np.random.normal() + random.random()
    bias.assign_add(noise * tf.range(10.0) / 100)


def careless(batch, generator):
    return batch | {"image": np.roll(batch["image"], np.random.randint(8), axis=1)}
"""


@pytest.fixture
def noisy(workdir):
    (workdir / "noisy.py").write_text(SOURCE)


def test_each_kind_of_draw_is_a_function_of_the_seed():
    def step(rows, seed):
        return [
            tf.random.normal([20]),
            tf.random.uniform([20], 0, 1000, tf.int32),
            tf.random.truncated_normal([20], seed=3),
            tf.random.shuffle(tf.range(20)),
            tf.random.categorical(tf.zeros([1, 50]), 20),
            tf.random.gamma([20], [0.5, 2.0]),
            tf.random.poisson([20], [30.0, 50.0]),
        ]

    def draws(function, step_number):
        return function(tf.constant(0), tf.constant([7, step_number]))

    first = traced_from_seed(step, tf.TensorSpec([], tf.int32), SEED)
    traced_again = traced_from_seed(step, tf.TensorSpec([], tf.int32), SEED)
    for at_0, at_1, again, eager in zip(
        draws(first, 0), draws(first, 1), draws(traced_again, 1), step(None, None), strict=True
    ):
        assert (at_0.shape, at_0.dtype) == (eager.shape, eager.dtype)
        assert not np.array_equal(at_0, at_1)
        np.testing.assert_array_equal(at_1, again)


def test_draws_differ_within_a_step_unless_they_share_a_seed():
    def step(rows, seed):
        in_a_loop = tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros([3]))
        unseeded = tf.concat([in_a_loop, tf.random.uniform([2]), tf.random.uniform([2])], axis=0)
        return unseeded, tf.random.uniform([2], seed=1), tf.random.uniform([2], seed=1)

    function = traced_from_seed(step, tf.TensorSpec([], tf.int32), SEED)
    unseeded, image, mask = function(tf.constant(0), tf.constant([0, 0]))
    assert len(set(unseeded.numpy())) == 7
    np.testing.assert_array_equal(image, mask)


@pytest.mark.parametrize(
    "setting",
    [
        "hooks=[noisy.shake]",
        pytest.param("trainer.jit=true", marks=pytest.mark.slow),
        pytest.param("trainer.accumulate=2", marks=pytest.mark.slow),
        pytest.param("trainer.shards=2", marks=pytest.mark.slow),
    ],
)
def test_a_model_with_tf_random_resumes_exactly_and_repeats_its_score(noisy, stop_early, setting):
    overrides = [*RUN, "model._target_=noisy.Jittery", setting]
    stopped = stop_early(overrides, step=4)
    resumed = orchestrator.train(overrides)
    assert resumed.id == stopped
    assert_same_run(resumed, orchestrator.train([*overrides, "resume=never"]))
    assert orchestrator.load(resumed.id).evaluate()["test/loss"] == pytest.approx(
        resumed.metrics["test/loss"]
    )


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model._target_=noisy.Sampled", "cannot be resumed: UniformCandidateSampler"),
        ("data.batch_transform=noisy.careless", "draw random numbers only from the generator"),
    ],
)
def test_random_numbers_that_cannot_be_resumed_are_refused(noisy, setting, cause):
    with pytest.raises(UserError, match=cause):
        orchestrator.train([*RUN, setting])
    assert not run_ids()
