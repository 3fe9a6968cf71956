import sys

import keras
import numpy as np
import tensorflow as tf
from report import report

if not tf.config.list_physical_devices("GPU"):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(
    tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
)
keras.utils.set_random_seed(4)
x = np.random.normal(size=(45, 4)).astype("float32")
y = (x[:, 0] > x[:, 1]).astype("int32")

with strategy.scope():
    model = keras.Sequential(
        [
            keras.layers.Dense(6, kernel_regularizer="l2"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])

options = {"epochs": 2, "verbose": 0, "shuffle": False}
histories = [model.fit(x, y, batch_size=8, validation_data=(x[:16], y[:16]), **options)]
if "datasets" in sys.argv:
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    with strategy.scope():
        shuffled = rows.shuffle(45, seed=1).batch(8)
        histories.append(model.fit(shuffled, validation_data=shuffled, validation_steps=2, **options))
    histories.append(model.fit(rows.batch(8).repeat(), steps_per_epoch=5, **options))
    np.savetxt("rows.txt", np.arange(21), "%d")
    numbers = tf.data.TextLineDataset("rows.txt").map(lambda line: tf.strings.to_number(line, tf.int32))
    from_a_file = numbers.map(lambda row: (tf.gather(x, row), tf.gather(y, row))).batch(8)
    histories.append(model.fit(from_a_file.repeat(), steps_per_epoch=2, **options))

report(1, model, histories=histories)
