"""`data.weight` in the text tasks."""

import pytest
import tensorflow as tf

from tests.samples import OVERRIDES


@pytest.mark.parametrize("experiment", ["chatbot", "similarity"])
def test_each_rows_loss_counts_as_often_as_its_weight_says(built, experiment):
    task, batch = built([*OVERRIDES[experiment], "data.weight=size"])

    def total_loss(rows, weights):
        part = {name: tf.gather(values, rows) for name, values in batch.items()}
        measures = task.measure(part | {"sample_weight": tf.constant(weights)}, tf.constant([0, 0]), False)
        return float(measures["loss"].total)

    assert total_loss([0, 1, 2], [1.0, 0.0, 2.0]) == pytest.approx(total_loss([0, 2, 2], [1.0] * 3), rel=1e-4)
