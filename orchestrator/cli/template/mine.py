"""Your own code. conf/experiment/mine.yaml names each piece, and nothing needs registering."""

from typing import Any

import keras
import numpy as np

import orchestrator


class MyModel(keras.Model):
    """Any Keras model will do. Name `outputs`, `input_shapes` or `vocabulary_size` to be told them."""

    def __init__(self, outputs: int, units: int = 128, dropout: float = 0.1) -> None:
        super().__init__()
        self.flatten = keras.layers.Flatten()
        self.hidden = keras.layers.Dense(units, activation="relu")
        self.dropout = keras.layers.Dropout(dropout)
        self.head = keras.layers.Dense(outputs)

    def call(self, inputs: Any) -> Any:
        return self.head(self.dropout(self.hidden(self.flatten(inputs))))


def add_noise(batch: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """An augmentation. Draw from `rng` alone, and the run still resumes exactly."""
    if "image" in batch:
        batch["image"] = batch["image"] + rng.normal(0, 16, batch["image"].shape)
    return batch


def log_error_rate(evaluation: orchestrator.Evaluation) -> None:
    """A hook, called after each evaluation."""
    if "val/accuracy" in evaluation.scores:
        evaluation.log("val/error_rate", 1 - evaluation.scores["val/accuracy"])
