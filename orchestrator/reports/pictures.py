"""The picture that suits a run's target, such as a confusion matrix."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.cells import cell_len

from orchestrator.data.fields import TARGET
from orchestrator.reports.charts import Axis, Chart, render, shorten

if TYPE_CHECKING:
    from orchestrator.data.columns.preprocessor import Preprocessor

CONFUSION_MATRIX = "confusion_matrix.svg"
PREDICTED_AGAINST_TRUE = "predicted_against_true.svg"
LABEL_SCORES = "label_scores.svg"
OUTPUTS = "outputs.svg"
NAMES = (CONFUSION_MATRIX, PREDICTED_AGAINST_TRUE, LABEL_SCORES, OUTPUTS)
MOST_PANELS = 12
MOST_CLASSES = 30
MOST_POINTS = 1500
LETTER_WIDTH = 6.8  # of one Latin letter in pixels, roughly; Hangul takes two
_SIZE = re.compile(r'viewBox="0 0 (\d+) (\d+)"')

PerRow = Mapping[str, np.ndarray]


def draw(rows: PerRow, preprocessor: "Preprocessor") -> dict[str, str]:
    """Return SVG files by name, drawn from each row's `predicted` and `true` in the user's units."""
    target = preprocessor.fields.get(TARGET)
    if target is None or target.kind not in _BY_KIND:
        return {}
    needed, picture = _BY_KIND[target.kind]
    # A task of the user's own may give other arrays, or none.
    shapes = {np.shape(rows.get(name, ())) for name in needed}
    if len(shapes) > 1 or 0 in shapes.pop():
        return {}
    return picture(rows, preprocessor)


def _of_classes(rows: PerRow, preprocessor: "Preprocessor", unit: str = "rows") -> dict[str, str]:
    predicted = np.ravel(rows["predicted"])
    true = np.ravel(rows["true"])
    if not _are_class_ids(np.stack([predicted, true]), len(preprocessor.classes)):
        return {}
    return {CONFUSION_MATRIX: confusion_matrix(predicted, true, preprocessor.classes, unit)}


def _of_numbers(rows: PerRow, preprocessor: "Preprocessor") -> dict[str, str]:
    predicted = np.ravel(rows["predicted"])
    true = np.ravel(rows["true"])
    return {PREDICTED_AGAINST_TRUE: predicted_against_true(predicted, true, preprocessor.target)}


def _of_masks(rows: PerRow, preprocessor: "Preprocessor") -> dict[str, str]:
    counts = rows["confusion"].sum(axis=0)
    classes = preprocessor.classes
    if counts.shape != (len(classes), len(classes)) or not counts.any():
        return {}
    true, predicted = np.nonzero(counts)
    return {CONFUSION_MATRIX: confusion_matrix(predicted, true, classes, "pixels", counts[true, predicted])}


def _of_labels(rows: PerRow, preprocessor: "Preprocessor") -> dict[str, str]:
    """Draw a bar for the F1 of each of the commonest labels."""
    predicted = rows["predicted"]
    true = rows["true"]
    labels = preprocessor.classes
    if true.shape[1:] != (len(labels),) or not true.dtype == predicted.dtype == bool:
        return {}
    sizes = true.sum(axis=0)
    scores = 2 * (predicted & true).sum(axis=0) / np.maximum(predicted.sum(axis=0) + sizes, 1)
    shown = np.argsort(-sizes, kind="stable")[:MOST_CLASSES].tolist()
    bars = [(shorten(labels[index], 28), scores[index], sizes[index]) for index in shown]
    title = "F1 of each label"
    if len(shown) < len(labels):
        title = f"F1 of the {len(shown)} commonest of {len(labels):,} labels"
    width = LETTER_WIDTH * max(cell_len(label) for label, _, _ in bars)
    return {LABEL_SCORES: render(LABEL_SCORES, title=title, bars=bars, label_width=width)}


def _of_several(rows: PerRow, preprocessor: "Preprocessor") -> dict[str, str]:
    """Draw the picture of each target, one below the other."""
    parts = getattr(preprocessor.target_column, "parts", ())
    if rows["true"].shape[1:] != (len(parts),):
        return {}
    panels = []
    top = 0
    for index, part in enumerate(parts[:MOST_PANELS]):
        present = ~np.isnan(rows["true"][:, index])
        if not present.any():
            continue
        predicted = rows["predicted"][present, index]
        true = rows["true"][present, index]
        if part.classes:
            picture = confusion_matrix(predicted, true, part.classes)
        else:
            picture = predicted_against_true(predicted, true, part.name)
        width, height = map(int, _SIZE.findall(picture)[0])
        panels.append({"name": part.name, "picture": picture, "top": top, "width": width})
        top += height + 32
    if not panels:
        return {}
    return {OUTPUTS: render(OUTPUTS, panels=panels, height=top)}


_PAIRS = ("predicted", "true")
# For each kind of target, the arrays that its picture needs, and what draws it.
_BY_KIND: dict[str, tuple[tuple[str, ...], Callable[[PerRow, "Preprocessor"], dict[str, str]]]] = {
    "class": (_PAIRS, _of_classes),
    "number": (_PAIRS, _of_numbers),
    "several": (_PAIRS, _of_several),
    "labels": (_PAIRS, _of_labels),
    "tags": (_PAIRS, functools.partial(_of_classes, unit="words")),
    "mask": (("confusion",), _of_masks),
    "array": (_PAIRS, _of_numbers),
}


def _are_class_ids(values: np.ndarray, classes: int) -> bool:
    return values.dtype.kind in "iub" and 0 <= values.min() <= values.max() < classes


def confusion_matrix(
    predicted: np.ndarray,
    true: np.ndarray,
    classes: Sequence[str],
    unit: str = "rows",
    times: np.ndarray | None = None,
) -> str:
    """Draw the matrix of the most confused classes. `times` says how often each pair occurs, if not once."""
    if times is None:
        times = np.ones(len(true), np.int64)
    predicted = predicted.astype(np.int64)
    true = true.astype(np.int64)
    wrong = predicted != true
    mistakes = np.bincount(
        np.concatenate([true[wrong], predicted[wrong]]), np.tile(times[wrong], 2), minlength=len(classes)
    )
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES])
    # Classes that are not shown share one last row and column, so that the table stays small.
    position = np.full(len(classes), len(shown))
    position[shown] = np.arange(len(shown))
    side = len(shown) + 1
    counts = np.bincount(position[true] * side + position[predicted], times, side**2)
    counts = counts.astype(np.int64).reshape(side, side)
    title = f"{1 - times[wrong].sum() / times.sum():.1%} right, of {times.sum():,} {unit}"
    if len(shown) < len(classes):
        title += f". The {len(shown)} most confused of {len(classes):,} classes"
    names = [str(classes[index]) for index in shown]
    return _draw_matrix(counts[:-1, :-1], counts.sum(axis=1), names, title)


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
    count = f"{len(shown):,}"
    if len(shown) < true.size:
        count += f" of {true.size:,}"
    axis = Axis.around(f"true {name} ({count} values)", values)
    chart = Chart(axis, Axis.around(f"predicted {name}", values), width=480, height=450)
    return render(PREDICTED_AGAINST_TRUE, chart=chart, points=shown)
