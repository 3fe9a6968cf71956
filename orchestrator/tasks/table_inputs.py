"""What a model for tables needs to know of the data: where the categories are, and some training rows."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from orchestrator.data.fields import Field, Rows
from orchestrator.models.table_ensemble import TableEnsemble
from orchestrator.tasks.base import Task

_MOST_ROWS = 20_000
_MOST_CELLS = 20_000_000


def one_hot_spans(fields: Mapping[str, Field]) -> list[tuple[int, int]] | None:
    """Return where each category starts and stops in the `features` of `model_inputs`, or None without
    features.
    """
    spans = []
    start = 0
    for field in fields.values():
        if field.kind == "numbers":
            start += field.shape[0] or 0
        elif field.kind == "categories":
            for size in field.sizes:
                spans.append((start, start + size))
                start += size
    if not start:
        return None
    return spans


def adapt_models(task: Task, train: Rows) -> None:
    """Fit the scaling of a built task's table models. It is kept in their weights."""
    for model in task.models.values():
        if isinstance(model, TableEnsemble):
            cells = sum(np.size(values) for values in tf.nest.flatten(task.inputs(train.take(np.arange(1)))))
            count = min(len(train), _MOST_ROWS, max(_MOST_CELLS // cells, 100))
            rows = np.sort(np.random.default_rng(0).choice(len(train), count, replace=False))
            model.adapt(task.inputs(train.take(rows)))
