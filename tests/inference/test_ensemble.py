"""The folds' answers are combined row by row."""

import numpy as np
import pytest

from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.columns.records import Records
from orchestrator.errors import UserError
from orchestrator.inference.ensemble import common_rows
from orchestrator.inference.finite import require_finite_predictions


def piece_without(skipped):
    kept = np.arange(5) != skipped
    return Records(None, kept, ArrayRows({"row": np.flatnonzero(kept)}))


def test_folds_that_skip_different_rows_are_averaged_on_the_same_ones():
    common = common_rows([piece_without(1), piece_without(3)])
    assert np.flatnonzero(common.kept).tolist() == [0, 2, 4]
    assert [rows.take(np.arange(len(rows)))["row"].tolist() for rows in common.rows] == [[0, 2, 4]] * 2


def test_the_prediction_for_one_of_several_targets_must_be_finite():
    with pytest.raises(UserError, match="prediction_price of prices-1 for row 2 "):
        require_finite_predictions({"prediction_price": np.array([1.0, np.nan])}, "prices-1")
