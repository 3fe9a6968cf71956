"""Looks at a sample of the stored training rows for an input that gives the target away, or holds nothing."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.data.cache.arrays import map_array
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import mapped_arrays
from orchestrator.data.fields import TARGET
from orchestrator.terminal import listed

_SAMPLE_ROWS, _LEAST_ROWS, _SAMPLE_IMAGES = 2000, 30, 64
_DARKEST_WHITE = 20


def row_warnings(folder: Path, preprocessor: Preprocessor) -> Iterator[str]:
    """`folder` holds the arrays of a store."""
    arrays, training = mapped_arrays(folder, preprocessor), map_array(folder / "train.rows", "int64")
    # In no order, so that in a file sorted by label equal values do not stand beside equal labels.
    rows = training[
        np.random.default_rng(0).choice(len(training), min(len(training), _SAMPLE_ROWS), replace=False)
    ]
    sample = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    if "image" in sample and len(rows) >= 4 and sample["image"][rows[:_SAMPLE_IMAGES]].max() < _DARKEST_WHITE:
        yield (
            f"The images are nearly black: no pixel of a sample reaches {_DARKEST_WHITE} of 255. "
            "If they use only part of their range, scale them in the files or with data.transform."
        )
    if TARGET not in sample or sample[TARGET].ndim > 1 or len(rows) < _LEAST_ROWS:
        return
    target, are_classes = sample[TARGET][rows], bool(preprocessor.classes)
    taken = {key: sample[key][rows] for key in ("numbers", "categories") if key in sample}
    starts, leaks = Counter[str](), []
    for column in preprocessor.columns:
        if (key := column.field().kind) in taken:
            values = taken[key][:, starts[key]]
            starts[key] += column.field().shape[0] or 0
            has_order = key == "numbers"
            if column.kind != "vector" and (
                _decides(values, target) or (has_order and _sorts(values, target, are_classes))
            ):
                leaks.append(column.name)
    if leaks:
        yield (
            f"{'Each of ' * (len(leaks) > 1)}{listed(leaks, 5)} alone gives the target "
            f"{preprocessor.target} away. "
            f"If it is not known when you predict, leave it out with 'data.kinds=[{leaks[0]}:ignore]'."
        )


def _decides(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether rows with one value have one target. Only values that come up often can show that."""
    order = np.argsort(values, kind="stable")
    same = np.diff(values[order]) == 0
    changes = (np.diff(target[order]) != 0)[same].sum()
    by_chance = np.count_nonzero(np.diff(target))
    return bool(same.mean() >= 0.8 and by_chance >= 10 and changes <= by_chance / 100)


def _sorts(values: np.ndarray, target: np.ndarray, are_classes: bool) -> bool:
    """Whether the rows, put in the order of the values, are in the order of their classes or targets."""
    ordered = target[np.argsort(values, kind="stable")]
    if are_classes:
        borders, by_chance = len(np.unique(target)) - 1, np.count_nonzero(np.diff(target))
        return bool(
            by_chance >= max(10, 5 * borders)
            and np.count_nonzero(np.diff(ordered)) <= borders + by_chance / 100
        )
    steps = np.diff(ordered)
    return bool(
        np.count_nonzero(steps) >= 10
        and min((steps > 0).sum(), (steps < 0).sum()) <= np.count_nonzero(steps) / 100
    )
