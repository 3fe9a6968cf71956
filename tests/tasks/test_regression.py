import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.errors import UserError
from orchestrator.tasks.regression import Regression
from tests.tasks.small_tasks import ROWS, X, build, dense, keras_loss, scores

FLAGS = (np.arange(ROWS) % 7 < 2).astype(float)
COUNTS = (np.arange(ROWS) ** 3 % 1013).astype(float)
GRAMS = 4000 + COUNTS / 7
SHARES = np.random.default_rng(0).dirichlet([1, 1, 1], ROWS)
LOGITS_LOSS = {"_target_": "keras.losses.BinaryCrossentropy", "from_logits": True}


def own_loss(true, predicted):
    return tf.abs(true - predicted) ** 1.5


@pytest.mark.parametrize(
    ("loss", "y", "activation", "in_keras"),
    [
        ("binary_crossentropy", FLAGS, "sigmoid", "sigmoid"),
        ("binary_crossentropy", FLAGS, None, "sigmoid"),
        ("binary_focal_crossentropy", FLAGS, None, "sigmoid"),
        ("dice", FLAGS, None, "sigmoid"),
        ("tversky", FLAGS, "sigmoid", "sigmoid"),
        ("poisson", COUNTS, "exponential", "exponential"),
        ("poisson", COUNTS, "softplus", "softplus"),
        ("poisson", COUNTS, None, "exponential"),
        ("categorical_crossentropy", SHARES, None, "softmax"),
        ("kl_divergence", SHARES, "softmax", "softmax"),
        ("cosine_similarity", SHARES, None, None),
        ("squared_hinge", FLAGS, None, None),
        ("mean_squared_error", FLAGS, "tanh", "tanh"),
        ("mean_squared_error", FLAGS, "hard_sigmoid", "hard_sigmoid"),
        ("mean_absolute_error", COUNTS, "relu", "relu"),
        ("mean_squared_logarithmic_error", COUNTS, "softplus", "softplus"),
    ],
)
def test_a_bounded_output_or_loss_learns_the_real_target(loss, y, activation, in_keras):
    columns = y.reshape(ROWS, -1).astype("float32")
    task, reference = Regression(loss), dense(columns.shape[1], in_keras)
    batch = build(task, dense(columns.shape[1], activation), y)
    assert scores(task, batch)["loss"] == pytest.approx(keras_loss(reference, loss, columns), rel=1e-4)
    assert np.allclose(task.predict(batch)["value"].numpy().reshape(ROWS, -1), reference(X), atol=1e-6)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_a_loss_from_logits_gets_logits_and_predictions_are_probabilities(activation):
    task = Regression(LOGITS_LOSS, [{"_target_": "keras.metrics.BinaryCrossentropy", "from_logits": True}])
    found = scores(task, build(task, dense(1, activation), FLAGS))
    expected = keras_loss(dense(1, "sigmoid"), "binary_crossentropy", FLAGS[:, None])
    assert (found["loss"], found["binary_crossentropy"]) == pytest.approx((expected, expected), rel=1e-4)


@pytest.mark.parametrize("loss", ["huber", "log_cosh", "mean_absolute_percentage_error"])
def test_a_loss_that_depends_on_units_gets_them_from_a_standardised_output(loss):
    task = Regression(loss)
    batch = build(task, dense(1), GRAMS)
    in_units = dense(1, None, keras.layers.Rescaling(GRAMS.std(), GRAMS.mean()))
    assert scores(task, batch)["loss"] == pytest.approx(keras_loss(in_units, loss, GRAMS[:, None]), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "last", "reading"),
    [
        ({}, [], "standardised"),
        ({}, [keras.layers.BatchNormalization(), keras.layers.Flatten()], "standardised"),
        ({}, [keras.layers.Rescaling(50, 4000)], "own units"),
        ({}, [keras.layers.Normalization(mean=4000.0, variance=9.0, invert=True)], "own units"),
        ({"standardize": False}, [], "own units"),
        ({"loss": f"{__name__}.own_loss"}, [], "own units"),
        ({"loss": f"{__name__}.own_loss", "standardize": True}, [], "standardised"),
    ],
)
def test_the_target_is_standardised_only_where_that_is_known_to_be_safe(arguments, last, reading, capsys):
    task, model = Regression(**arguments), dense(1, None, *last)
    batch = build(task, model, GRAMS)
    scale, mean = (GRAMS.std(), GRAMS.mean()) if reading == "standardised" else (1, 0)
    assert np.allclose(task.predict(batch)["value"], model(X).numpy()[:, 0] * scale + mean)
    assert task.scaling() == {"numbers": "standardised", "target": reading}
    is_surprising = reading == "own units" and "standardize" not in arguments
    assert ("task.standardize" in capsys.readouterr().err) == is_surprising


@pytest.mark.parametrize("y", [FLAGS, COUNTS])
def test_whole_targets_reach_the_loss_exactly(y):
    task = Regression("poisson")
    batch = build(task, dense(1), y)
    assert task.measure(batch, None, False)["true"].numpy().tolist() == y.tolist()


def test_metrics_get_what_they_need():
    task = Regression(metrics=["pearson_correlation", "TruePositives", "FalseNegatives"])
    found = scores(task, build(task, dense(1, "sigmoid"), FLAGS))
    expected = np.corrcoef(FLAGS, dense(1, "sigmoid")(X)[:, 0])[0, 1]
    assert found["pearson_correlation"] == pytest.approx(expected, abs=1e-5)
    assert found["true_positives"] + found["false_negatives"] == FLAGS.sum()


@pytest.mark.parametrize(
    ("arguments", "y", "activation", "message"),
    [
        ({"loss": "binary_crossentropy"}, COUNTS, None, "from 0 to 1, and the data has"),
        ({"metrics": ["AUC"]}, COUNTS, None, "from 0 to 1"),
        ({"loss": "poisson"}, COUNTS - 1, None, "the data has -1"),
        ({"loss": "msle"}, COUNTS - 1, None, "0 or more"),
        ({"loss": "mape"}, COUNTS, None, "other than 0"),
        ({"loss": "hinge"}, COUNTS, None, "-1 and 1"),
        ({"loss": "cosine_similarity"}, COUNTS, None, "the target has one"),
        ({"loss": "sparse_categorical_crossentropy"}, FLAGS, None, "task=classification"),
        ({"loss": "binary_crossentropy", "standardize": True}, FLAGS, None, "task.standardize"),
        ({}, GRAMS, "sigmoid", "from 0 to 1, and the target runs from 4000"),
        ({}, COUNTS - 1, "relu", "task.standardize=false"),
    ],
)
def test_targets_out_of_reach_are_refused(arguments, y, activation, message):
    with pytest.raises(UserError, match=message):
        build(Regression(**arguments), dense(1, activation), y)


def test_an_own_task_cannot_learn_a_standardised_target_through_a_sigmoid():
    build(orchestrator.Task(), dense(1), FLAGS)
    with pytest.raises(UserError, match="standardised target"):
        build(orchestrator.Task(), dense(1, "sigmoid"), FLAGS)


def test_a_subclass_with_its_own_measure_must_say_what_its_model_learns():
    class Mine(Regression):
        def measure(self, batch, seed, training):
            return {"loss": (self.model(self.inputs(batch))[:, 0] - batch["target"]) ** 2}

    with pytest.raises(UserError, match=r"task\.standardize"):
        build(Mine(), dense(1, "leaky_relu"), GRAMS)
    task = Mine(standardize=True)
    build(task, dense(1, "leaky_relu"), GRAMS)
    assert task.scaling()["target"] == "standardised"


@pytest.mark.slow
def test_a_stored_poisson_run_predicts_counts_far_below_the_mean(workdir):
    x = np.linspace(-2, 2, 200)
    counts = np.round(np.exp(1.5 * x + 1))
    np.savetxt("rows.csv", np.c_[x, counts], "%g", ",", header="x,y", comments="")
    data = ["+experiment=regression", "data.path=rows.csv", "data.target=y"]
    settings = ["task.loss=poisson", "model.hidden=[]", "optimizer.learning_rate=0.1", "trainer.epochs=25"]
    run = orchestrator.train([*data, *settings, "trainer.jit=false"])
    predicted = orchestrator.load(run.id).predict({"x": [-2.0, 2.0]})["prediction"]
    assert 0 < predicted[0] < 0.5 and predicted[1] == pytest.approx(counts[-1], rel=0.25)
