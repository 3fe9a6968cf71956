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

_SAMPLE_ROWS = 2000
_LEAST_ROWS = 30
_SAMPLE_IMAGES = 64
_DARKEST_WHITE = 20


def row_warnings(folder: Path, preprocessor: Preprocessor) -> Iterator[str]:
    """Yield the warnings about the store in `folder`."""
    arrays = mapped_arrays(folder, preprocessor)
    training = map_array(folder / "train.rows", "int64")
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
    target = sample[TARGET][rows]
    are_classes = bool(preprocessor.classes)
    taken = {key: sample[key][rows] for key in ("numbers", "categories") if key in sample}
    starts = Counter[str]()
    leaks = []
    for column in preprocessor.columns:
        key = column.field().kind
        if key in taken:
            values = taken[key][:, starts[key]]
            starts[key] += column.field().shape[0] or 0
            if column.kind == "vector":
                continue
            if _decides(values, target) or (key == "numbers" and _sorts(values, target, are_classes)):
                leaks.append(column.name)
    if leaks:
        which = f"Each of {listed(leaks, 5)}" if leaks[1:] else leaks[0]
        yield (
            f"{which} alone gives the target {preprocessor.target} away. "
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
    steps = np.diff(target[np.argsort(values, kind="stable")])
    changes = np.count_nonzero(steps)
    if are_classes:
        borders = len(np.unique(target)) - 1
        by_chance = np.count_nonzero(np.diff(target))
        return bool(by_chance >= max(10, 5 * borders) and changes <= borders + by_chance / 100)
    turns = min((steps > 0).sum(), (steps < 0).sum())
    return bool(changes >= 10 and turns <= changes / 100)
