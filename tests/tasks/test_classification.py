import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.targets import plain_name
from orchestrator.errors import UserError
from orchestrator.tasks.classification import Classification
from orchestrator.tasks.losses import FAMILIES, REFUSALS
from orchestrator.tasks.model_graph import ending_of
from tests.tasks.small_tasks import ROWS, X, build, dense, keras_loss, scores

THREE, TWO = np.arange(ROWS) % 3, np.arange(ROWS) % 2
ARGUMENTS = {
    "categorical_generalized_cross_entropy": {"q": 0.5},
    "IoU": {"num_classes": 3, "target_class_ids": [0, 1]},
    "OneHotIoU": {"num_classes": 3, "target_class_ids": [0, 1]},
    "MeanIoU": {"num_classes": 3},
    "OneHotMeanIoU": {"num_classes": 3},
    "PrecisionAtRecall": {"recall": 0.5},
    "RecallAtPrecision": {"precision": 0.3},
    "SensitivityAtSpecificity": {"specificity": 0.5},
    "SpecificityAtSensitivity": {"sensitivity": 0.5},
    "TopKCategoricalAccuracy": {"k": 2},
    "SparseTopKCategoricalAccuracy": {"k": 2},
    "top_k_categorical_accuracy": {"k": 2},
    "sparse_top_k_categorical_accuracy": {"k": 2},
}
ENDINGS = [(3, None), (3, "softmax"), (3, "sigmoid"), (3, "tanh"), (1, None), (1, "sigmoid"), (1, "tanh")]
ON_ANY_OUTPUT = ("hinge", "error", "huber", "logcosh", "cosine", "r2", "correlation")


def names_in(module):
    return [name for name in dir(module) if not name.startswith("_")]


def usable(module, units):
    refused = ["percentage", *(["categoricalhinge", "cosine"] if units == 1 else [])]
    names = [name for name in names_in(module) if plain_name(name) not in REFUSALS]
    return [name for name in names if not any(word in plain_name(name) for word in refused)]


def choice(module, name):
    return {"_target_": f"{module.__name__}.{name}", **ARGUMENTS.get(name, {})}


def made(module, name):
    found, arguments = getattr(module, name), ARGUMENTS.get(name, {})
    return found(**arguments) if inspect.isclass(found) else lambda y, out: found(y, out, **arguments)


def for_keras(name, model, y, is_loss):
    """The targets and outputs with which a user of `fit` would get a sound value."""
    name, last = plain_name(name), model.layers[0]
    output, logits = model(X), tf.constant(X) @ last.kernel.value
    is_one_unit, activation = last.units == 1, last.activation.__name__
    columns = np.eye(max(last.units, 2), dtype="float32")[y]
    if any(word in name for word in ON_ANY_OUTPUT):
        if is_one_unit and "correlation" in name:
            return columns[:, 1:].T, tf.transpose(output)
        return columns[:, -last.units :], output
    logits = output if activation == "tanh" else logits
    is_over_classes = any(word in name for word in ("categorical", "kl", "score", "onehot"))
    both = tf.concat([0 * logits, logits], 1) if is_one_unit else logits
    if name in ("accuracy", "iou", "meaniou"):
        return y, tf.argmax(both, 1)
    if is_one_unit and not is_over_classes:
        return columns[:, 1:], keras.ops.sigmoid(logits)
    targets = y if "sparse" in name or "generalized" in name else columns
    # Pushing every sigmoid to 1 would satisfy these two.
    if activation == "sigmoid" and not is_one_unit and not any(w in name for w in ("kl", "generalized")):
        return targets, output
    if is_loss and name.startswith("binary") and activation != "softmax":
        return targets, keras.ops.sigmoid(logits)
    return targets, keras.ops.softmax(both)


@pytest.mark.parametrize("module", [keras.losses, keras.metrics])
def test_every_loss_and_metric_of_keras_is_classified(module):
    assert [name for name in names_in(module) if plain_name(name) not in FAMILIES | REFUSALS] == []


@pytest.mark.filterwarnings("ignore:.*received `from_logits")
@pytest.mark.parametrize(("units", "activation"), ENDINGS)
def test_every_loss_and_metric_has_the_value_that_keras_gives(units, activation, monkeypatch):
    model, y = dense(units, activation), THREE if units == 3 else TWO
    metrics = usable(keras.metrics, units)
    task = Classification(metrics=[choice(keras.metrics, name) | {"name": f"m_{name}"} for name in metrics])
    ours = scores(task, build(task, model, y))
    for name in metrics:
        expected = np.mean(made(keras.metrics, name)(*for_keras(name, model, y, is_loss=False)))
        assert ours[f"m_{name}"] == pytest.approx(expected, rel=1e-4, abs=1e-5), name

    ending = ending_of(model, tf.constant(X))  # traced once, not for each loss
    monkeypatch.setattr("orchestrator.tasks.classification.ending_of", lambda *_: ending)
    for name in usable(keras.losses, units):
        task = Classification(choice(keras.losses, name))
        targets, outputs = for_keras(name, model, y, is_loss=True)
        model.compile(optimizer=None, loss=made(keras.losses, name))
        expected = float(model.compute_loss(X, tf.constant(targets), outputs))
        assert scores(task, build(task, model, y))["loss"] == pytest.approx(expected, rel=1e-4), name


@pytest.mark.parametrize(
    ("task", "units", "activation", "message"),
    [
        ({"loss": "CTC"}, 2, None, "compares sequences"),
        ({"loss": "circle"}, 2, None, "embeddings"),
        ({"loss": "mape"}, 2, None, "divides by the target"),
        ({"metrics": ["Mean"]}, 2, None, "values and weights"),
        ({"loss": "categorical_hinge"}, 1, None, "two units"),
        ({}, 1, "relu", "numbers from 0 up"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(task, units, activation, message):
    with pytest.raises(UserError, match=message):
        build(Classification(**task), dense(units, activation), TWO)


@pytest.mark.parametrize(("loss", "activation"), [("mse", None), (None, "hard_sigmoid")])
def test_one_unit_that_estimates_the_label_is_cut_at_a_half(loss, activation):
    task, model = Classification(loss), dense(1, activation)
    batch = build(task, model, TWO)
    output = model(X).numpy()[:, 0]
    assert scores(task, batch)["accuracy"] == pytest.approx(np.mean((output > 0.5) == TWO))
    assert task.predict(batch)["probabilities"][:, 1].numpy() == pytest.approx(output.clip(0, 1), abs=1e-5)


def test_sigmoids_trained_one_by_one_are_predicted_as_they_are():
    task, model = Classification("binary_crossentropy"), dense(3, "sigmoid")
    batch = build(task, model, THREE)
    assert np.allclose(task.predict(batch)["probabilities"], model(X), atol=1e-6)


@pytest.mark.parametrize("arguments", [{"from_logits": True}, {"from_logits": True, "ignore_class": 1}])
def test_a_losses_own_arguments_count(arguments):
    task = Classification({"_target_": "keras.losses.SparseCategoricalCrossentropy", **arguments})
    expected = keras_loss(dense(3), keras.losses.SparseCategoricalCrossentropy(**arguments), THREE)
    assert scores(task, build(task, dense(3), THREE))["loss"] == pytest.approx(expected, rel=1e-5)
