import keras
import pytest
import tensorflow as tf
from keras.src.utils.naming import to_snake_case

from orchestrator.compat.keras_graph import (
    attached_logits,
    compile_arguments,
    forget_compiled_metrics,
    snake_case,
)


@pytest.mark.parametrize("activation", [keras.ops.softmax, keras.ops.sigmoid])
def test_keras_attaches_the_logits_to_its_probabilities(activation):
    logits = tf.constant([[200.0, -200.0]])
    assert attached_logits(activation(logits)).numpy().tolist() == [[200, -200]]
    assert attached_logits(logits) is None


def test_metrics_keep_the_names_that_they_are_logged_under():
    assert [snake_case(name) for name in ("AUC", "F1Score", "MeanIoU")] == ["auc", "f1_score", "mean_io_u"]


def test_each_metric_of_keras_gets_the_name_that_keras_would_give_it():
    names = [*dir(keras.metrics), "My_Score", "top-5 Hits", "ABCd1Ef"]
    assert list(map(snake_case, names)) == list(map(to_snake_case, names))


def test_what_a_model_was_compiled_with_can_be_read_and_its_metrics_dropped():
    model, loss = keras.Sequential([keras.layers.Dense(1)]), keras.losses.Huber()
    assert compile_arguments(model) == {}
    model.compile(loss=loss, metrics=["mae"])
    assert compile_arguments(model)["loss"] is loss
    forget_compiled_metrics(model)
    assert [metric.name for metric in model.metrics] == ["loss"]
