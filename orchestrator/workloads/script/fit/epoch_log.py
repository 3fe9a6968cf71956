"""The Keras callback that records each epoch of a script's `fit` with its run."""

from typing import Any

import keras
import numpy as np

from orchestrator.engine.steps.keras_step import learning_rates, optimizers_of
from orchestrator.workloads.script.scores import logged_name
from orchestrator.workloads.script.session import ScriptRun


class EpochLog(keras.callbacks.Callback):
    """Its `scores` are the numbers of the last epoch, under their logged names."""

    def __init__(self, script: ScriptRun) -> None:
        super().__init__()
        self.scores: dict[str, float] = {}
        self._script = script

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        arrays = {name: np.asarray(value) for name, value in logs.items() if not keras.tree.is_nested(value)}
        self.scores = {
            logged_name(str(name)): float(value)
            for name, value in arrays.items()
            if not value.ndim and value.dtype.kind in "biuf"
        }
        if rates := learning_rates(optimizers_of(self.model).values()):
            self.scores.setdefault("train/learning_rate", rates[-1])
        self._script.log_epoch(self.scores)
