"""A served model's labels, in the type that the data had."""

import numpy as np

from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.inference.outputs import PREDICTION, Columns


def with_typed_labels(columns: Columns, preprocessor: Preprocessor) -> Columns:
    """`columns`, with `prediction` as integers where it holds labels and all classes are whole numbers."""
    target, labels = preprocessor.target_column, columns[PREDICTION]
    numbers = target.numbers if isinstance(target, ClassTarget) else None
    are_labels = labels.dtype == object and labels.ndim == 1 and "probability" in columns
    if not numbers or not are_labels or not numbers.keys() >= set(labels):
        return columns
    return columns | {PREDICTION: np.array([numbers[label] for label in labels], np.int64)}
