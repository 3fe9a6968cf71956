"""The picture that suits a run's task: a confusion matrix, or predicted against true values."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.cells import cell_len

from orchestrator.data.fields import TARGET
from orchestrator.reports.charts import Axis, Chart, render, shorten

if TYPE_CHECKING:
    from orchestrator.data.columns.preprocessor import Preprocessor

CONFUSION_MATRIX, PREDICTED_AGAINST_TRUE = "confusion_matrix.svg", "predicted_against_true.svg"
NAMES = (CONFUSION_MATRIX, PREDICTED_AGAINST_TRUE)
MOST_CLASSES = 30
MOST_POINTS = 1500
LETTER_WIDTH = 6.8  # of one Latin letter in pixels, roughly; Hangul takes two


def draw(rows: Mapping[str, np.ndarray], preprocessor: "Preprocessor") -> dict[str, str]:
    """Files by name, from each row's `predicted` and `true`. Numbers are in the user's units."""
    target = preprocessor.fields.get(TARGET)
    if target is None or "predicted" not in rows or "true" not in rows:
        return {}
    if np.shape(rows["predicted"]) != np.shape(rows["true"]) or not np.size(rows["true"]):
        return {}
    predicted, true = np.ravel(rows["predicted"]), np.ravel(rows["true"])
    if target.kind == "class" and _are_class_ids(np.stack([predicted, true]), len(preprocessor.classes)):
        return {CONFUSION_MATRIX: confusion_matrix(predicted, true, preprocessor.classes)}
    if target.kind == "number":
        return {PREDICTED_AGAINST_TRUE: predicted_against_true(predicted, true, preprocessor.target)}
    return {}


def _are_class_ids(values: np.ndarray, classes: int) -> bool:
    return values.dtype.kind in "iub" and 0 <= values.min() <= values.max() < classes


def confusion_matrix(predicted: np.ndarray, true: np.ndarray, classes: Sequence[str]) -> str:
    predicted, true = predicted.astype(np.int64), true.astype(np.int64)
    wrong = predicted != true
    mistakes = np.bincount(np.concatenate([true[wrong], predicted[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES])
    # Classes that are not shown share one last row and column, so that the table stays small.
    position = np.full(len(classes), len(shown))
    position[shown] = np.arange(len(shown))
    side = len(shown) + 1
    counts = np.bincount(position[true] * side + position[predicted], minlength=side**2).reshape(side, side)
    title = f"{1 - wrong.mean():.1%} right, of {len(true):,} rows"
    if len(shown) < len(classes):
        title += f". The {len(shown)} most confused of {len(classes):,} classes"
    return _draw_matrix(counts[:-1, :-1], counts.sum(axis=1), [str(classes[index]) for index in shown], title)


def _draw_matrix(counts: np.ndarray, totals: np.ndarray, names: list[str], title: str) -> str:
    labels = [shorten(name, 28) for name in names]
    cells = [
        (row, column, counts[row, column], counts[row, column] / totals[row])
        for row, column in np.argwhere(counts).tolist()
    ]
    return render(
        CONFUSION_MATRIX,
        title=title,
        names=names,
        labels=labels,
        cells=cells,
        cell=max(min(72, 380 // len(names)), 8 + LETTER_WIDTH * len(str(counts.max())), 22),
        label_width=LETTER_WIDTH * max(map(cell_len, labels)),
        title_width=LETTER_WIDTH * len(title),
    )


def predicted_against_true(predicted: np.ndarray, true: np.ndarray, target: str | None) -> str:
    points = np.stack([true, predicted], axis=1).astype(np.float64)
    points = points[np.isfinite(points).all(axis=1)]
    shown = points[:: max(math.ceil(len(points) / MOST_POINTS), 1)].tolist()
    values = [value for point in shown for value in point]
    name = shorten(target or "value", 40)
    count = f"{len(shown):,}" if len(shown) == true.size else f"{len(shown):,} of {true.size:,}"
    axis = Axis.around(f"true {name} ({count} values)", values)
    chart = Chart(axis, Axis.around(f"predicted {name}", values), width=480, height=450)
    return render(PREDICTED_AGAINST_TRUE, chart=chart, points=shown)
