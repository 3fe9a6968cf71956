import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from report import report

keras.utils.set_random_seed(4)
LATENT = 3
points = np.random.normal([2, -1], 0.5, (1000, 2)).astype("float32")
means = []


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((LATENT,)), layers.Dense(2)])
        self.critic = keras.Sequential([keras.Input((2,)), layers.Dense(16, "relu"), layers.Dense(1)])
        self.seed_generator = keras.random.SeedGenerator(7)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer
        self.loss_fn = keras.losses.BinaryCrossentropy(from_logits=True)

    def train_step(self, real):
        size = ops.shape(real)[0]
        fake = self.generator(keras.random.normal((size, LATENT), seed=self.seed_generator))
        labels = ops.concatenate([ops.ones((size, 1)), ops.zeros((size, 1))])
        labels += 0.05 * tf.random.uniform(tf.shape(labels))
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.critic(ops.concatenate([fake, real])))
        self.d_optimizer.apply(
            tape.gradient(d_loss, self.critic.trainable_weights), self.critic.trainable_weights
        )
        with tf.GradientTape() as tape:
            verdicts = self.critic(self.generator(keras.random.normal((size, LATENT))))
            g_loss = self.loss_fn(ops.zeros((size, 1)), verdicts)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


class Monitor(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        drawn = self.model.generator(keras.random.normal((200, LATENT)))
        means.append(np.mean(drawn, axis=0).tolist())


gan = GAN()
gan.compile(keras.optimizers.Adam(0.02, beta_1=0.5), keras.optimizers.Adam(0.02, beta_1=0.5))
history = gan.fit(tf.data.Dataset.from_tensor_slices(points).batch(32), epochs=4, callbacks=[Monitor()])

report(1 / (1 + np.abs(np.subtract(means[-1], [2, -1])).mean()), gan, histories=[history], means=means)
