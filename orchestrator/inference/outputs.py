"""A task's raw outputs in the user's own terms. The names of the outputs say how."""

import numpy as np

from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import PREDICTION, Columns, Target, class_columns
from orchestrator.data.fields import PAD, TARGET

EMBEDDING = "embedding"


def in_user_terms(outputs: Columns, preprocessor: Preprocessor, embeddings: bool) -> Columns:
    """`prediction` comes first. Outputs named `embedding...` are left out unless asked for."""
    rest = {name: values for name, values in outputs.items() if embeddings or not name.startswith(EMBEDDING)}
    rest = rest or dict(outputs)
    target = preprocessor.target_column
    if PREDICTION in rest:
        main = {PREDICTION: rest.pop(PREDICTION)}
    elif isinstance(target, Target) and (own := target.predictions(rest)):
        main = own
    elif "probabilities" in rest and rest["probabilities"].ndim == 2:
        main = class_columns(
            rest.pop("probabilities"), preprocessor.classes, rest.pop("decision_threshold", None)
        )
    elif "tokens" in rest:
        main = {PREDICTION: np.array(preprocessor.decode_text(rest.pop("tokens")), object)}
    elif "output" in rest and _is_like_a_number_target(rest["output"], preprocessor):
        standardised = rest.pop("output").reshape(-1, *preprocessor.fields[TARGET].shape)
        scale, mean = np.float32(preprocessor.target_scale), np.float32(preprocessor.target_mean)
        main = {PREDICTION: standardised * scale + mean}
    else:
        main = {PREDICTION: rest.pop("value" if "value" in rest else next(iter(rest)))}
    for index, column in enumerate(preprocessor.inputs):
        if f"{EMBEDDING}_{index}" in rest:
            main[f"{EMBEDDING}_{column}"] = rest.pop(f"{EMBEDDING}_{index}")
    return {
        name: _as_text(values) if values.dtype == object else values for name, values in (main | rest).items()
    }


def _is_like_a_number_target(values: np.ndarray, preprocessor: Preprocessor) -> bool:
    target = preprocessor.fields.get(TARGET)
    return (
        target is not None
        and target.kind == "number"
        and values.shape[1:] in (target.shape, (*target.shape, 1))
    )


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """One after another. Arrays that follow the length of their batch's text are padded to the longest."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    shape = np.max([part.shape for part in parts], axis=0)
    gaps = ([(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts)
    return np.concatenate(
        [np.pad(part, gap, constant_values=PAD) for part, gap in zip(parts, gaps, strict=True)]
    )


def holds_label_lists(values: np.ndarray) -> bool:
    """Whether each cell is a list of labels, of its own length."""
    return values.ndim == 1 and len(values) > 0 and isinstance(values[0], list)


def _as_text(values: np.ndarray) -> np.ndarray:
    """TensorFlow gives text as bytes."""
    return np.frompyfunc(
        lambda cell: cell.decode(errors="replace") if isinstance(cell, bytes) else cell, 1, 1
    )(values)


def with_typed_labels(columns: Columns, preprocessor: Preprocessor) -> Columns:
    """`columns`, with `prediction` as integers where it holds labels and all classes are whole numbers."""
    target = preprocessor.target_column
    if isinstance(target, Target):
        return target.typed(columns)
    labels = columns[PREDICTION]
    numbers = target.numbers if isinstance(target, ClassTarget) else None
    are_labels = labels.dtype == object and labels.ndim == 1 and "probability" in columns
    if not numbers or not are_labels or not numbers.keys() >= set(labels):
        return columns
    return columns | {PREDICTION: np.array([numbers[label] for label in labels], np.int64)}
