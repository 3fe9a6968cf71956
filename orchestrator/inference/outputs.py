"""A task's raw outputs in the user's own terms. The names of the outputs say how."""

from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.target import PREDICTION, Columns, class_columns
from orchestrator.data.fields import PAD, TARGET

EMBEDDING = "embedding"


def has_embeddings(names: Iterable[str]) -> bool:
    return any(name.startswith(EMBEDDING) for name in names)


def without_embeddings(outputs: Columns) -> Columns:
    return {name: values for name, values in outputs.items() if not name.startswith(EMBEDDING)}


def is_prediction(column: str) -> bool:
    """Return whether it is `prediction`, or the prediction for one of several targets."""
    return column.partition("_")[0] == PREDICTION


def in_user_terms(outputs: Columns, preprocessor: Preprocessor, embeddings: bool = False) -> Columns:
    """Return the columns, `prediction` first. Outputs named `embedding...` are left out unless asked for."""
    rest = dict(outputs)
    if not embeddings:
        rest = without_embeddings(outputs) or rest
    target = preprocessor.target_column
    if PREDICTION in rest:
        main = {PREDICTION: rest.pop(PREDICTION)}
    elif target and (own := target.predictions(rest)):
        main = own
    elif "probabilities" in rest and rest["probabilities"].ndim == 2:
        main = class_columns(
            rest.pop("probabilities"), preprocessor.classes, rest.pop("decision_threshold", None)
        )
    elif "tokens" in rest:
        main = {PREDICTION: np.array(preprocessor.decode_text(rest.pop("tokens")), object)}
    elif "output" in rest and _is_like_a_number_target(rest["output"], preprocessor):
        standardised = rest.pop("output").reshape(-1, *preprocessor.fields[TARGET].shape)
        scale = np.float32(preprocessor.target_scale)
        main = {PREDICTION: standardised * scale + np.float32(preprocessor.target_mean)}
    elif "value" in rest:
        main = {PREDICTION: rest.pop("value")}
    else:
        main = {PREDICTION: rest.pop(next(iter(rest)))}
    for index, column in enumerate(preprocessor.inputs):
        if f"{EMBEDDING}_{index}" in rest:
            main[f"{EMBEDDING}_{column}"] = rest.pop(f"{EMBEDDING}_{index}")
    return {name: as_text(values) for name, values in (main | rest).items()}


def _is_like_a_number_target(values: np.ndarray, preprocessor: Preprocessor) -> bool:
    target = preprocessor.fields.get(TARGET)
    return (
        target is not None
        and target.kind == "number"
        and values.shape[1:] in (target.shape, (*target.shape, 1))
    )


def joined(parts: Sequence[Columns]) -> Columns:
    """Return the parts' rows, one after another."""
    return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}


def _concatenated(arrays: list[np.ndarray]) -> np.ndarray:
    """Join the arrays. Those that follow the length of their batch's text are padded to the longest."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    shape = np.max([array.shape for array in arrays], axis=0)
    padded = []
    for array in arrays:
        gaps = [(0, gap) for gap in shape[1:] - array.shape[1:]]
        padded.append(np.pad(array, [(0, 0), *gaps], constant_values=PAD))
    return np.concatenate(padded)


def holds_label_lists(values: np.ndarray) -> bool:
    """Return whether each cell is a list of labels, of its own length."""
    return values.ndim == 1 and len(values) > 0 and isinstance(values[0], list)


def as_text(values: np.ndarray) -> np.ndarray:
    """Decode the bytes that TensorFlow gives for text. Any other array is returned as it is."""
    if values.dtype != object:
        return values
    return np.frompyfunc(_decoded, 1, 1)(values)


def _decoded(cell: object) -> object:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return cell


def with_typed_labels(columns: Columns, preprocessor: Preprocessor) -> Columns:
    """Make `prediction` integers, where it holds labels and all classes are whole numbers."""
    if target := preprocessor.target_column:
        return target.as_served(columns)
    return columns
