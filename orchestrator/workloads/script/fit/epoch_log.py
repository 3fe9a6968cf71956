"""The Keras callback that records each epoch of a script's `fit` with its run."""

from typing import Any

import keras
import numpy as np

from orchestrator.workloads.script.fit.stepper import learning_rates, optimizers_of
from orchestrator.workloads.script.session import ScriptRun


class EpochLog(keras.callbacks.Callback):
    def __init__(self, script: ScriptRun) -> None:
        super().__init__()
        self._script = script

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scalars = {name: np.asarray(value) for name, value in logs.items() if not keras.tree.is_nested(value)}
        numbers = {
            str(name): float(value)
            for name, value in scalars.items()
            if not value.ndim and value.dtype.kind in "biuf"
        }
        if rates := learning_rates(optimizers_of(self.model).values()):
            numbers.setdefault("learning_rate", rates[-1])
        self._script.log_epoch(numbers)
