import keras
import numpy as np
import pytest

from orchestrator.errors import UserError
from orchestrator.tasks.classification import Classification
from orchestrator.tasks.regression import Regression
from tests.tasks.small_tasks import ROWS, X, build, dense, keras_loss, scores

CLASSES = np.arange(ROWS) % 3


def crossentropy(reduction):
    return {"_target_": "keras.losses.SparseCategoricalCrossentropy", "reduction": reduction}


@pytest.mark.parametrize("reduction", ["mean", "sum_over_batch_size", "mean_with_sample_weight"])
def test_a_loss_that_asks_for_a_mean_is_that_of_keras(reduction):
    task, model = Classification(crossentropy(reduction)), dense(3, "softmax")
    found = scores(task, build(task, model, CLASSES))["loss"]
    loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
    assert found == pytest.approx(keras_loss(model, loss, CLASSES), rel=1e-5)


@pytest.mark.parametrize("reduction", ["sum", "none", None])
def test_a_loss_that_asks_for_no_mean_is_refused(reduction):
    task = Regression({"_target_": "keras.losses.Huber", "reduction": reduction})
    with pytest.raises(UserError, match=f"Huber cannot be used here: it has reduction={reduction}"):
        scores(task, build(task, dense(1), X[:, 0]))


def test_dividing_by_the_weights_is_refused():
    task = Classification(crossentropy("mean_with_sample_weight"), class_weights=[1, 2, 3])
    with pytest.raises(UserError, match="reduction=mean_with_sample_weight"):
        scores(task, build(task, dense(3, "softmax"), CLASSES))
