import random

import keras
import tensorflow as tf
from report import report

keras.utils.set_random_seed(1)
GOOD, BAD, OTHER = (
    ["좋다", "최고", "great"],
    ["별로", "최악", "awful"],
    ["영화", "정말", "the", "plot", "배우"],
)
labels = [random.randrange(2) for _ in range(600)]
texts = [" ".join([*random.sample(OTHER, 3), random.choice(GOOD if label else BAD)]) for label in labels]
raw = tf.data.Dataset.from_tensor_slices((texts, labels))

vectorize = keras.layers.TextVectorization(max_tokens=50, output_sequence_length=6)
vectorize.adapt(raw.map(lambda text, _: text).batch(64))
train = raw.take(500).filter(lambda text, _: tf.strings.length(text) > 0).batch(24)  # of unknown length

inputs = keras.Input((), dtype="string")
x = keras.layers.Embedding(50, 8)(vectorize(inputs))
x = keras.layers.Dropout(0.1)(keras.layers.GlobalAveragePooling1D()(x))
model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(x))
model.compile(
    keras.optimizers.RMSprop(0.03), "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC()]
)
history = model.fit(train, epochs=4, validation_data=raw.skip(500).batch(32), validation_freq=2, verbose=2)

report(history.history["val_accuracy"][-1], model, histories=[history], words=vectorize.get_vocabulary())
