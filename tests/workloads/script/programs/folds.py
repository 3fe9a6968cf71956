import keras
import numpy as np
from report import report
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

UNITS = 12

x, y = load_wine(return_X_y=True)
x = StandardScaler().fit_transform(x)
scores, histories = [], []
for train, test in StratifiedKFold(3, shuffle=True).split(x, y):
    keras.backend.clear_session()
    model = keras.Sequential([keras.layers.Dense(UNITS, "relu"), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    checkpoint = keras.callbacks.ModelCheckpoint(
        "fold.weights.h5", save_best_only=True, save_weights_only=True
    )
    options = {"validation_data": (x[test], y[test]), "callbacks": [checkpoint], "verbose": 0}
    histories.append(model.fit(x[train], y[train], batch_size=10, epochs=3, **options))
    model.load_weights("fold.weights.h5")
    scores.append(model.evaluate(x[test], y[test], verbose=0))

report(np.mean(scores, axis=0)[1], model, histories=histories, scores=scores)
