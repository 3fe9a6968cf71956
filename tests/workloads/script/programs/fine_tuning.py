import keras
import numpy as np
import tensorflow as tf
from report import report

rng = np.random.default_rng()
x = rng.normal(size=(800, 6)).astype("float32")
y = (x[:, 0] + x[:, 1] * x[:, 2] > 0).astype("float32")
jitter = keras.layers.GaussianNoise(0.05)


def augment(features, label):
    return jitter(features, training=True) * tf.random.uniform([], 0.95, 1.05), label


train = tf.data.Dataset.from_tensor_slices((x[:640], y[:640])).cache().shuffle(640).batch(32)
train = train.map(augment, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
validation = tf.data.Dataset.from_tensor_slices((x[640:], y[640:])).shuffle(160).batch(50)
for features, _ in train.take(1):
    print("A batch has the shape", features.shape)

base = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.BatchNormalization()], name="base")
inputs = keras.Input((6,))
model = keras.Model(inputs, keras.layers.Dense(1)(base(inputs, training=False)))
loss, metrics = keras.losses.BinaryCrossentropy(from_logits=True), [keras.metrics.BinaryAccuracy(threshold=0)]

base.trainable = False
model.compile(optimizer=keras.optimizers.Adam(0.03), loss=loss, metrics=metrics)
first = model.fit(train, epochs=2, validation_data=validation)

base.trainable = True
model.compile(optimizer=keras.optimizers.Adam(0.02), loss=loss, metrics=metrics)
second = model.fit(train, epochs=6, initial_epoch=len(first.epoch), validation_data=validation)

report(model.evaluate(validation, verbose=0)[1], model, histories=[first, second])
