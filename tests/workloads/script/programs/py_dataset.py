import math

import keras
import numpy as np
from report import report
from sklearn.datasets import load_digits


class Digits(keras.utils.PyDataset):
    def __init__(self, x, y, batch_size, noise=0.0, **options):
        super().__init__(**options)
        self.x, self.y, self.batch_size, self.noise = x, y, batch_size, noise
        self.order = np.arange(len(x))
        self.rng = np.random.default_rng()

    def __len__(self):
        return math.ceil(len(self.x) / self.batch_size)

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        noise = self.rng.normal(0, self.noise, (len(rows), 64)) if self.noise else 0
        return self.x[rows] + noise, self.y[rows]

    def on_epoch_end(self):
        if self.noise:
            np.random.shuffle(self.order)


x, y = load_digits(return_X_y=True)
train = Digits(x[:1500] / 16, y[:1500], 64, noise=0.2)
validation = Digits(x[1500:] / 16, y[1500:], 100, workers=2)


def less_noise(epoch, logs):
    train.noise *= np.random.uniform(0.6, 0.9)


model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(
    keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
callback = keras.callbacks.LambdaCallback(on_epoch_end=less_noise)
history = model.fit(train, epochs=4, validation_data=validation, callbacks=[callback])

report(history.history["val_accuracy"][-1], model, histories=[history], noise=train.noise)
