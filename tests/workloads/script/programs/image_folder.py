from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from report import report

painter = np.random.default_rng(0)
for channel, colour in enumerate(["빨강", "green", "blue"]):
    Path("photos", colour).mkdir(parents=True, exist_ok=True)
    for number in range(70):
        pixels = painter.integers(0, 160, (10, 10, 3))
        pixels[..., channel] += 60
        keras.utils.save_img(f"photos/{colour}/{number}.png", pixels, scale=False)

train, validation = keras.utils.image_dataset_from_directory(
    "photos", validation_split=0.2, subset="both", seed=1337, image_size=(8, 8), batch_size=8
)
classes = train.class_names
train = train.map(lambda images, labels: (tf.image.random_flip_left_right(images), labels), tf.data.AUTOTUNE)

layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(6, 3, activation="relu")]
model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
model.compile(
    keras.optimizers.Adam(0.03),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(train.prefetch(2), validation_data=validation, epochs=4, class_weight={0: 2.0, 1: 1.0})

report(history.history["val_accuracy"][-1], model, histories=[history], classes=classes)
