"""Refuse to use a model whose weights or predictions are not numbers."""

from collections.abc import Iterable

import numpy as np

from orchestrator.data.columns.target import Columns
from orchestrator.errors import UserError
from orchestrator.inference.outputs import is_prediction


def require_finite_weights(arrays: Iterable[np.ndarray]) -> None:
    """Refuse NaN and infinity. Minus infinity is let through, because masks hold it."""
    for array in arrays:
        # The maximum is NaN if any value is.
        if array.dtype.kind == "f" and not array.max(initial=0) < np.inf:
            raise UserError(
                "The model's weights are not finite: its training diverged.\n"
                "Name another run, or train again with a lower learning rate."
            )


def require_finite_predictions(columns: Columns, model_name: str, rows_before: int = 0) -> None:
    """Refuse an answer that is not finite. `rows_before` of the input's rows come before these."""
    for name, values in columns.items():
        # A task's further outputs may be infinite by design, as the logarithm of a probability of 0 is.
        if values.dtype.kind != "f" or not (is_prediction(name) or name == "probability"):
            continue
        is_finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        if not is_finite.all():
            row = rows_before + int(is_finite.argmin()) + 1
            raise UserError(
                f"The {name} of {model_name} for row {row:,} of the input is not finite.\n"
                "Look for a missing or huge value in that row. If it has none, the training diverged."
            )
