"""Models that users write for `fit`."""

import keras
import tensorflow as tf


class Plain(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.flatten, self.head = keras.layers.Flatten(), keras.layers.Dense(outputs, kernel_regularizer="l2")

    def call(self, inputs):
        return self.head(self.flatten(inputs))


class OwnStep(Plain):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x * 0.5, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        return {"loss": loss, "doubled": 2 * loss}


class OwnLoss(Plain):
    def __init__(self, outputs):
        super().__init__(outputs)
        self.size = keras.metrics.Mean(name="size")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        self.size.update_state(tf.square(y_pred))
        return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(tf.square(y_pred))


class OwnTest(OwnStep):
    def test_step(self, data):
        return {"loss": tf.constant(7.0), "three": tf.constant(3.0)}


class OwnCompile(OwnStep):
    def compile(self, first_optimizer, second_optimizer):
        super().compile()


class OwnPrediction(Plain):
    def predict_step(self, data):
        return tf.argmax(self(data), axis=1)


def compiled(outputs, rate=0.5, loss="sparse_categorical_crossentropy", metric="accuracy"):
    model = Plain(outputs)
    model.compile(keras.optimizers.SGD(rate), loss, metrics=[metric])
    return model
