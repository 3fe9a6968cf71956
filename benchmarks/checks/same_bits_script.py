"""The plain Keras scripts of `same_bits`: `python same_bits_script.py NAME`. Records depend on each line."""

import sys

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
numbers = np.random.default_rng(0)
# 45 training rows in batches of 8, so that each epoch ends in a short batch.
x = numbers.normal(size=(60, 6)).astype("float32")
y = x[:, :3].argmax(axis=1)
VALIDATION = (x[45:], y[45:])


class NoisyInputs(keras.Model):
    def train_step(self, batch):
        inputs, targets = batch
        inputs += tf.random.normal(tf.shape(inputs), stddev=0.1)
        with tf.GradientTape() as tape:
            predicted = self(inputs, training=True)
            loss = self.compute_loss(y=targets, y_pred=predicted)
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(inputs, targets, predicted)


def compiled_model(*middle, model_type=keras.Model, rate=0.01, jit_compile="auto"):
    inputs = keras.Input((6,))
    values = inputs
    for layer in (keras.layers.Dense(8, "relu"), *middle, keras.layers.Dense(3, "softmax")):
        values = layer(values)
    model = model_type(inputs, values)
    optimizer = keras.optimizers.Adam(rate)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=jit_compile)
    return model


def arrays():
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    # The rate is too high, so that the validation loss stops improving and both callbacks act.
    model = compiled_model(keras.layers.BatchNormalization(), rate=0.5)
    model.fit(x, y, batch_size=8, epochs=20, validation_split=0.25, callbacks=callbacks, verbose=0)


def dataset():
    batches = tf.data.Dataset.from_tensor_slices((x[:45], y[:45])).shuffle(20).batch(8)
    validation = tf.data.Dataset.from_tensor_slices(VALIDATION).batch(8)
    compiled_model(keras.layers.Dropout(0.3)).fit(batches, epochs=3, validation_data=validation, verbose=0)


def generator():
    def batches():
        while True:
            rows = numbers.integers(45, size=8)
            yield x[rows], y[rows]

    compiled_model().fit(batches(), epochs=3, steps_per_epoch=5, validation_data=VALIDATION, verbose=0)


def own_step():
    model = compiled_model(model_type=NoisyInputs)
    model.fit(x[:45], y[:45], batch_size=8, epochs=3, validation_data=VALIDATION, verbose=0)


def jit_compile():
    model = compiled_model(keras.layers.Dropout(0.3), jit_compile=True)
    model.fit(x[:45], y[:45], batch_size=8, epochs=3, validation_data=VALIDATION, verbose=0)


if __name__ == "__main__":
    scripts = {script.__name__: script for script in (arrays, dataset, generator, own_step, jit_compile)}
    scripts[sys.argv[1]]()
