"""The picture that suits a run's task: a confusion matrix, predicted against true values, or replies."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.cells import cell_len

from orchestrator.data.fields import TARGET
from orchestrator.reports.charts import (
    BLUE,
    CELL_WIDTH,
    FAINT_INK,
    INK,
    Axis,
    Chart,
    label,
    picture,
    shorten,
    tooltip,
)
from orchestrator.reports.markup import Markup, tag

if TYPE_CHECKING:
    from orchestrator.data.columns.preprocessor import Preprocessor

CONFUSION_MATRIX, PREDICTED_AGAINST_TRUE = "confusion_matrix.svg", "predicted_against_true.svg"
NAMES = (CONFUSION_MATRIX, PREDICTED_AGAINST_TRUE)
MOST_CLASSES = 30
MOST_POINTS = 1500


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


def confusion_matrix(predicted: np.ndarray, true: np.ndarray, classes: Sequence[str]) -> Markup:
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


def _draw_matrix(counts: np.ndarray, totals: np.ndarray, names: list[str], title: str) -> Markup:
    labels = [shorten(name, 28) for name in names]
    cell = max(min(72, 380 // len(names)), 8 + CELL_WIDTH * len(str(counts.max())), 22)
    longest = CELL_WIDTH * max(map(cell_len, labels))
    slanted = longest > cell - 4
    anchor, turn = ("end", -45) if slanted else ("middle", 0)
    left, top, size = longest + 40, 32, cell * len(names)
    height = top + size + 46 + (0.72 * longest if slanted else 0)
    marks = [label(title, left, 20, "start", INK)]
    for row, name in enumerate(labels):
        middle = cell * (row + 0.5)
        marks.append(label(name, left - 8, top + middle + 4, "end"))
        marks.append(label(name, left + middle, top + size + 16, anchor, turn=turn))
    for row, column in zip(*np.nonzero(counts), strict=True):
        count, x, y = counts[row, column], left + cell * column, top + cell * row
        share = count / totals[row]
        colour = BLUE if row == column else "#c2410c"
        strength = 0.12 + 0.88 * share
        square = tag("rect", x=x, y=y, width=cell, height=cell, fill=colour, fill_opacity=strength)
        number = label(str(count), x + cell / 2, y + cell / 2 + 4, fill="white" if strength > 0.6 else INK)
        hint = tooltip(f"{names[row]} predicted as {names[column]}: {count:,} ({share:.0%})")
        marks.append(tag("g", hint, square, number))
    marks.append(tag("rect", x=left, y=top, width=size, height=size, fill="none", stroke="#cbd2d9"))
    marks.append(label("true", 16, top + size / 2, fill=INK, turn=-90))
    marks.append(label("predicted", left + size / 2, height - 8, fill=INK))
    return picture(left + max(size, CELL_WIDTH * len(title)) + 16, height, "confusion matrix", marks)


def predicted_against_true(predicted: np.ndarray, true: np.ndarray, target: str | None) -> Markup:
    points = np.stack([true, predicted], axis=1).astype(np.float64)
    points = points[np.isfinite(points).all(axis=1)]
    shown = points[:: max(math.ceil(len(points) / MOST_POINTS), 1)].tolist()
    values = [value for point in shown for value in point]
    name = shorten(target or "value", 40)
    count = f"{len(shown):,}" if len(shown) == true.size else f"{len(shown):,} of {true.size:,}"
    axis = Axis.around(f"true {name} ({count} values)", values)
    chart = Chart(axis, Axis.around(f"predicted {name}", values), width=480, height=450)
    corners = [(axis.low, axis.low), (axis.high, axis.high)]
    diagonal = chart.line(corners, stroke=FAINT_INK, stroke_dasharray="4 4")
    # One path with round caps draws all the dots, in a tenth of the bytes that circles take.
    dots = "".join(f"M{x:.1f} {y:.1f}h0" for x, y in map(chart.place, shown))
    style = {"stroke": BLUE, "stroke_linecap": "round", "stroke_opacity": "0.6"}
    return chart.draw([diagonal, tag("path", d=dots, stroke_width=6 if len(shown) < 300 else 3.5, **style)])
