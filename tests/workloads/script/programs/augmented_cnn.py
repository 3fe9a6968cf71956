import keras
import numpy as np
from keras import layers
from report import report
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS = 4

digits = load_digits()
images = digits.images[..., None].astype("float32")
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, test_size=0.2)

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Rescaling(1 / 16),
        layers.RandomTranslation(0.05, 0.05),
        layers.GaussianNoise(0.05),
        layers.Conv2D(8, 3, activation="relu"),
        layers.BatchNormalization(momentum=0.8),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    keras.callbacks.EarlyStopping(monitor="val_accuracy", patience=3, restore_best_weights=True),
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.2),
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.CSVLogger("log.csv"),
]
history = model.fit(x_train, y_train, batch_size=64, epochs=EPOCHS, validation_split=0.1, callbacks=callbacks)

best = keras.models.load_model("best.keras")
accuracy = np.mean(best.predict(x_test, verbose=0).argmax(axis=1) == y_test)
with open("log.csv") as log:
    report(accuracy, model, best, histories=[history], log=log.read())
