"""A GAN: a task with a step of its own, two models and two optimizers. It logs its samples as pictures.

python -m orchestrator +experiment=gan
"""

import math

import keras
import numpy as np
import tensorflow as tf

import orchestrator

GRID = 8


def generator(input_shapes, units=128):
    return keras.Sequential(
        [
            keras.layers.Dense(units, "leaky_relu"),
            keras.layers.Dense(units, "leaky_relu"),
            keras.layers.Dense(math.prod(input_shapes), "sigmoid"),
            keras.layers.Reshape(input_shapes),
        ]
    )


def discriminator():
    return keras.Sequential(
        [
            keras.layers.Flatten(),
            keras.layers.Dense(128, "leaky_relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1),
        ]
    )


class Gan(orchestrator.Task):
    main_metric = "pixel_gap"

    def __init__(self, noise=16):
        self.noise = noise

    def build(self, setup):
        self.generator, self.discriminator = setup.make_model(), discriminator()
        self.discriminator(self.generate(1, seed=(0, 0)))  # the first call creates the weights
        self.models = {"generator": self.generator, "discriminator": self.discriminator}
        self.optimizers = {name: setup.make_optimizer(beta_1=0.5) for name in self.models}

    def generate(self, count, seed, training=False):
        # With a fixed seed, the pictures of each evaluation come from the same noise.
        return self.generator(tf.random.stateless_normal([count, self.noise], seed), training=training)

    def train_step(self, batch, seed):
        real = self.inputs(batch)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generate(tf.shape(real)[0], seed, training=True)
            on_real, on_fake = (self.discriminator(images, training=True) for images in (real, fake))
            # This is the mean on one device, and a replica's share of it on several.
            average = tf.nn.compute_average_loss
            losses = {
                "generator": average(tf.nn.softplus(-on_fake)),
                "discriminator": average(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake)),
            }
        weights = {name: model.trainable_variables for name, model in self.models.items()}
        gradients = {name: tape.gradient(losses[name], weights[name]) for name in self.models}
        for name, optimizer in self.optimizers.items():
            optimizer.apply_gradients(zip(gradients[name], weights[name], strict=True))
        return {"loss": losses["generator"], "discriminator_loss": losses["discriminator"]}

    def measure(self, batch, seed, training):
        real = self.inputs(batch)
        fake = self.generate(tf.shape(real)[0], seed)
        return {"loss": tf.reduce_mean(tf.nn.softplus(-self.discriminator(fake))), "real": real, "fake": fake}

    def scores(self, means, rows):
        """A GAN's loss does not rank its checkpoints. How far each pixel's mean and spread are off does."""
        gaps = [
            tf.abs(statistic(rows["real"], axis=0) - statistic(rows["fake"], axis=0))
            for statistic in (tf.reduce_mean, tf.math.reduce_std)
        ]
        return means | {"pixel_gap": tf.reduce_mean(gaps)}

    def predict(self, batch):
        """How real the discriminator takes each image to be."""
        return {"prediction": tf.sigmoid(self.discriminator(self.inputs(batch)))[:, 0]}

    def after_evaluation(self, evaluation):
        images = self.generate(GRID * GRID, seed=(0, 0)).numpy()
        evaluation.log_image("samples", np.vstack([np.hstack(row) for row in np.split(images, GRID)]))
