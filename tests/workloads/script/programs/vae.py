import keras
import tensorflow as tf
from keras import layers, ops
from report import report
from sklearn.datasets import load_digits

keras.utils.set_random_seed(3)


class Sampling(layers.Layer):
    def call(self, inputs):
        mean, log_variance = inputs
        return mean + ops.exp(0.5 * log_variance) * tf.random.normal(tf.shape(mean))


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(8)])
        self.decoder = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(64, "sigmoid")])
        self.sampling = Sampling()
        self.total = keras.metrics.Mean(name="total_loss")
        self.divergence = keras.metrics.Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total, self.divergence]

    def train_step(self, pixels):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(pixels), 2, axis=1)
            drawn = self.decoder(self.sampling([mean, log_variance]))
            error = 64 * ops.mean(keras.losses.binary_crossentropy(pixels, drawn))
            kl = -0.5 * ops.mean(ops.sum(1 + log_variance - mean**2 - ops.exp(log_variance), axis=1))
            total = error + kl
        self.optimizer.apply_gradients(
            zip(tape.gradient(total, self.trainable_weights), self.trainable_weights, strict=True)
        )
        self.total.update_state(total)
        self.divergence.update_state(kl)
        return {"loss": self.total.result(), "kl_loss": self.divergence.result()}


vae = VAE()
vae.compile(optimizer=keras.optimizers.Adam(0.01))
history = vae.fit(load_digits().data / 16, epochs=4, batch_size=100, shuffle=False)

report(20 / history.history["loss"][-1], vae, histories=[history], sample=float(tf.random.normal([])))
