"""What a Hydra user writes today: `model.fit` with per-epoch MLflow logging, under one of Hydra's launchers.

`sweep_speed.py` runs this. It reads the images from one uncompressed file, which is the quickest way.
"""

import contextlib
import os
import sys

import hydra
from hydra.core.config_store import ConfigStore

from orchestrator.runtime.cluster.connection import connect
from orchestrator.runtime.devices.budget import usable_cores

ConfigStore.instance().store(
    "peer", {"images": "???", "store": "???", "threads": 0, "epochs": 3, "rate": 1e-3, "seed": 0, "steps": 1}
)


@hydra.main(version_base="1.3", config_name="peer")
def trial(config) -> None:
    import keras
    import mlflow
    import numpy as np
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(config.threads)
    keras.backend.clear_session()
    keras.utils.set_random_seed(config.seed)
    with np.load(config.images) as arrays:
        train, test = (arrays[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
        labels = arrays["y_train"]
        test_labels = arrays["y_test"]
    layers = [keras.layers.Dense(width, activation="relu") for width in (128, 64)]
    model = keras.Sequential([keras.Input([784]), *layers, keras.layers.Dense(10)])
    model.compile(
        keras.optimizers.Adam(config.rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=config.steps,
    )
    mlflow.set_tracking_uri(config.store)
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        log = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: mlflow.log_metrics(logs, epoch))
        model.fit(train, labels, 32, config.epochs, verbose=0, callbacks=[log], validation_split=0.1)
        mlflow.log_metric("test_accuracy", model.evaluate(test, test_labels, verbose=0)[1])


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with contextlib.ExitStack() as stack:
        if "hydra/launcher=ray" in sys.argv:
            # The launcher uses a Ray that is running. Ours stays on loopback, and starts sooner than its own.
            stack.enter_context(connect(cores=usable_cores()))
        trial()
