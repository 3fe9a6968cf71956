import keras
import pytest
import tensorflow as tf

from orchestrator.compat.keras_graph import attached_logits, snake_case


@pytest.mark.parametrize("activation", [keras.ops.softmax, keras.ops.sigmoid])
def test_keras_attaches_the_logits_to_its_probabilities(activation):
    logits = tf.constant([[200.0, -200.0]])
    assert attached_logits(activation(logits)).numpy().tolist() == [[200, -200]]
    assert attached_logits(logits) is None


def test_metrics_keep_the_names_that_they_are_logged_under():
    assert [snake_case(name) for name in ("AUC", "F1Score", "MeanIoU")] == ["auc", "f1_score", "mean_io_u"]
