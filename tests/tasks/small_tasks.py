"""Tasks built on a few rows in memory, without a run."""

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.number_target import NumberTarget
from orchestrator.data.columns.numeric import VectorColumn
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.engine.evaluation import as_tensors
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.sums import split_measures

ROWS = 24
X = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
X_MEAN, X_SCALE = [100.0, 0.0, -3.0, 7.0], [20.0, 1.0, 0.1, 2.0]
PIXELS = np.random.default_rng(1).integers(0, 256, (ROWS, 6, 6, 3), np.uint8)


def dense(units, activation=None, *more):
    initializer = keras.initializers.RandomNormal(stddev=0.6, seed=3)
    layer = keras.layers.Dense(units, activation, kernel_initializer=initializer)
    return keras.Sequential([keras.Input([4]), layer, *more])


def build(task, model, y, images=False):
    """Build the task on `model`, and return its batch. Whole-number `y` are classes."""
    if y.dtype.kind == "i":
        target, stored = ClassTarget("y", [str(label) for label in range(y.max() + 1)]), y.astype("int32")
    else:
        columns = y.reshape(ROWS, -1)
        mean, scale = columns.mean(0), columns.std(0)
        target = NumberTarget("y", mean.tolist(), scale.tolist(), length=len(mean))
        stored = ((y - mean) / scale).astype("float32")
    column = ImageColumn("x", shape=(6, 6, 3)) if images else VectorColumn("x", X_MEAN, X_SCALE, length=4)
    arrays = ({"image": PIXELS} if images else {"numbers": X}) | {"target": stored}
    preprocessor, batch = Preprocessor([column], target), as_tensors(arrays)
    task.fields = preprocessor.fields
    setup = TaskSetup(preprocessor, {"train": ArrayRows(arrays)}, batch, lambda **_: model, lambda: None)
    task.build(setup)
    task.choose_scaling(setup)
    return batch


def scores(task, batch):
    sums, rows = split_measures(task.measure(batch, tf.zeros([2], tf.int32), False), batch)
    means = {name: total / weight for name, (total, weight) in sums.items()}
    return {name: float(value) for name, value in task.scores(means, rows).items()}


def keras_loss(model, loss, y, x=X):
    """What `fit` would report on these weights."""
    model.compile(optimizer=None, loss=loss)
    return float(model.compute_loss(x, tf.constant(y), model(x), training=False))
