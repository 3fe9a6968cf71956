import keras
import numpy as np
from report import report

PAST = 12
series = (np.sin(np.arange(900) / 5) + np.random.normal(0, 0.05, 900)).astype("float32")[:, None]
windows = {"sequence_length": PAST, "batch_size": 32}
train = keras.utils.timeseries_dataset_from_array(series[:700], series[PAST:], shuffle=True, **windows)
validation = keras.utils.timeseries_dataset_from_array(series[700:-1], series[700 + PAST :], **windows)

model = keras.Sequential([keras.Input((PAST, 1)), keras.layers.LSTM(8), keras.layers.Dense(1)])
model.compile(optimizer=keras.optimizers.Adam(0.02), loss="mse", metrics=["mae"])
checkpoint = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True, save_best_only=True)
history = model.fit(
    train.repeat(),
    steps_per_epoch=25,
    epochs=4,
    validation_data=validation,
    validation_steps=4,
    callbacks=[checkpoint],
)

model.load_weights("best.weights.h5")
report(1 - model.evaluate(validation, verbose=0)[1], model, histories=[history])
