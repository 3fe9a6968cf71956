"""A task's raw outputs in the user's own terms. The names of the outputs say how."""

import numpy as np

from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import TARGET

Columns = dict[str, np.ndarray]

PREDICTION = "prediction"
EMBEDDING = "embedding"
# Above this many classes, a column for each would bury the answer.
MOST_PROBABILITY_COLUMNS = 100


def in_user_terms(outputs: Columns, preprocessor: Preprocessor, embeddings: bool) -> Columns:
    """`prediction` comes first. Outputs named `embedding...` are left out unless asked for."""
    rest = {name: values for name, values in outputs.items() if embeddings or not name.startswith(EMBEDDING)}
    rest = rest or dict(outputs)
    if PREDICTION in rest:
        main = {PREDICTION: rest.pop(PREDICTION)}
    elif "probabilities" in rest and rest["probabilities"].ndim == 2:
        main = _labels(rest.pop("probabilities"), preprocessor.classes, rest.pop("decision_threshold", None))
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


def _labels(probabilities: np.ndarray, classes: list[str], threshold: np.ndarray | None) -> Columns:
    """A `threshold` is the probability from which the second of two classes is chosen."""
    count = probabilities.shape[1]
    chosen = probabilities.argmax(axis=1) if threshold is None else (probabilities[:, 1] >= threshold) * 1
    labels = classes if len(classes) == count else [str(index) for index in range(count)]
    columns = {
        PREDICTION: np.array(labels, object)[chosen],
        "probability": probabilities[np.arange(len(chosen)), chosen],
    }
    if count <= MOST_PROBABILITY_COLUMNS:
        columns |= {f"probability_{label}": probabilities[:, index] for index, label in enumerate(labels)}
    return columns


def _as_text(values: np.ndarray) -> np.ndarray:
    """TensorFlow gives text as bytes."""
    return np.frompyfunc(
        lambda cell: cell.decode(errors="replace") if isinstance(cell, bytes) else cell, 1, 1
    )(values)


def with_typed_labels(columns: Columns, preprocessor: Preprocessor) -> Columns:
    """`columns`, with `prediction` as integers where it holds labels and all classes are whole numbers."""
    target, labels = preprocessor.target_column, columns[PREDICTION]
    numbers = target.numbers if isinstance(target, ClassTarget) else None
    are_labels = labels.dtype == object and labels.ndim == 1 and "probability" in columns
    if not numbers or not are_labels or not numbers.keys() >= set(labels):
        return columns
    return columns | {PREDICTION: np.array([numbers[label] for label in labels], np.int64)}
