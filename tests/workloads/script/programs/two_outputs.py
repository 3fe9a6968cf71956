import argparse

import keras
import numpy as np
from report import report

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--learning-rate", type=float, default=0.03)
options = parser.parse_args()
keras.utils.set_random_seed(5)

title, tags = np.random.normal(size=(750, 5)), np.random.randint(2, size=(750, 3))
targets = {"priority": title[:, :1] + tags[:, :1], "team": title[:, 1:4].argmax(axis=1)}
weights = {"priority": np.random.uniform(0.5, 2, 750), "team": np.where(targets["team"] == 2, 3.0, 1.0)}

inputs = [keras.Input((5,)), keras.Input((3,))]
x = keras.layers.Dense(24, "relu", kernel_regularizer=keras.regularizers.L2(1e-4))(
    keras.layers.concatenate(inputs)
)
x = keras.layers.Dropout(0.1)(x)
outputs = {"priority": keras.layers.Dense(1)(x), "team": keras.layers.Dense(3, "softmax")(x)}
model = keras.Model(inputs, outputs)
model.compile(
    optimizer=keras.optimizers.AdamW(
        options.learning_rate, use_ema=True, ema_momentum=0.8, global_clipnorm=1.0
    ),
    loss={"priority": "mse", "team": "sparse_categorical_crossentropy"},
    loss_weights={"priority": 0.5, "team": 1.0},
    weighted_metrics={"team": ["accuracy"]},
)


class BatchLosses(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.losses = []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append((batch, logs["loss"]))


batch_losses = BatchLosses()
decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
history = model.fit(
    [title, tags],
    targets,
    sample_weight=weights,
    batch_size=25,
    epochs=options.epochs,
    validation_split=0.15,
    shuffle=False,
    callbacks=[batch_losses, decay],
    verbose=0,
)

accuracy = np.mean(model.predict([title, tags], verbose=0)["team"].argmax(axis=1) == targets["team"])
report(accuracy, model, histories=[history], batches=batch_losses.losses)
