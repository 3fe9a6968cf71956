"""Planted divergences in calls of `fit`, which must go on just as they would without a post-mortem."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from tests.analysis import faults
from tests.workloads.script import launch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")]
AMPLE_TIME = "trainer.postmortem_seconds=3600"


def table(**cells):
    """`r87c1=0` sets a cell."""
    x = np.random.default_rng(0).uniform(1, 2, (200, 3)).astype("float32")
    y = x.sum(axis=1, keepdims=True)
    for name, value in cells.items():
        x[tuple(map(int, name[1:].split("c")))] = value
    return x, y


def fit(*arguments, overrides=(), **named):
    return orchestrator.fit(*arguments, overrides=[AMPLE_TIME, *overrides], **named)


def compiled(model, optimizer="adam", loss="mse", **options):
    model.compile(optimizer, loss, **options)
    return model


@pytest.fixture
def finding(cli):
    keras.utils.set_random_seed(0)

    def read():
        found = json.loads(cli("diagnose", "last", "--json").stdout)["findings"][0]
        assert found["kind"] == "not_finite"
        return found

    return read


def verdict(found):
    return found["cause"], found["layer"], [row.get("index", row) for row in found["rows"]]


def test_a_script_with_terminate_on_nan_keeps_its_status_and_names_the_index(workdir, finding):
    Path("train.py").write_text(
        "import keras\n"
        "from tests.analysis.faults import Loans\n"
        "from tests.analysis.test_postmortem_of_fit import compiled, table\n"
        "stop = keras.callbacks.TerminateOnNaN(raise_error=True)\n"
        "compiled(Loans(1)).fit(*table(r87c1=0), validation_split=0.2, verbose=0, callbacks=[stop])\n"
    )
    done = launch.command(workdir, "run", "seed=0", AMPLE_TIME, "train.py")
    assert done.returncode == 1
    assert "NaN or Inf loss encountered" in done.stderr
    assert "One row causes it: index 87 of the arrays (x[87, 1] = 0)." in done.stderr
    assert verdict(finding()) == ("rows", "ratio", [87])


class Noisy(keras.Model):
    """Its loss is infinite for one row, but its gradient is finite, so it trains on."""

    def __init__(self):
        super().__init__()
        self.dropout, self.dense = keras.layers.Dropout(0.3), keras.layers.Dense(1)

    def call(self, x, training=False):
        self.add_loss(tf.reduce_mean(1 / x))
        return self.dense(self.dropout(x + tf.random.normal(tf.shape(x)), training=training))


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_fit_goes_on_to_the_same_bits_as_without_a_post_mortem(workdir, finding, as_dataset):
    def outcome(seconds):
        keras.utils.set_random_seed(0)
        model, data = compiled(Noisy(), metrics=["mae"]), table(r120c1=0)
        if as_dataset:
            data = [tf.data.Dataset.from_tensor_slices(data).shuffle(200, seed=1).batch(32)]
        rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (epoch + 1))
        overrides = [f"trainer.postmortem_seconds={seconds}"]
        history = fit(model, *data, epochs=3, verbose=0, callbacks=[rates], overrides=overrides)
        assert np.isfinite(model.dense.kernel.numpy()).all()
        variables = [each.numpy().tobytes() for each in (*model.variables, *model.optimizer.variables)]
        return variables, history.history, np.random.rand(), float(tf.random.uniform([]))

    without = outcome(0)
    assert not list(workdir.rglob("divergence.json"))
    assert outcome(3600) == without
    assert (finding()["rows"][0]["index"], finding()["values"]) == (120, [{"x[120, 1]": "0"}])


def test_missing_values_in_many_rows_are_found_behind_a_relu(workdir, finding):
    x, y = table()
    x[::3, 2] = np.nan
    model = compiled(faults.chain(keras.layers.Dense(4, "relu", name="first")))
    fit(model, x, y, shuffle=False, batch_size=12, verbose=0)
    assert verdict(finding()) == ("rows", "first", [0, 3, 6, 9])


def test_a_target_that_the_loss_cannot_take_is_a_fault_of_its_row(workdir, finding):
    x, y = table()
    y[150] = 0
    model = compiled(faults.linear(1), loss=lambda true, output: tf.abs(true - output) / true)
    fit(model, x, y, verbose=0)
    assert verdict(finding()) == ("rows", None, [150])
    assert finding()["values"] == [{"y[150, 0]": "0"}]


def test_a_rate_that_a_callback_raises_in_a_later_epoch_is_replayed(workdir, finding):
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.001 if epoch < 3 else 0.12)
    fit(compiled(faults.linear(1), "sgd"), *table(), epochs=30, verbose=0, callbacks=[rates])
    assert finding()["cause"] == "learning_rate", finding()["message"]
    assert finding()["step"] > 21


def test_a_saturated_output_is_a_fault_of_the_loss_and_not_of_its_row(workdir, finding):
    def naive(true, output):
        return -true * tf.math.log(output) - (1 - true) * tf.math.log(1 - output)

    x, y = table()
    model = compiled(keras.Sequential([keras.layers.Dense(1, "sigmoid")]), keras.optimizers.Adam(0.5), naive)
    fit(model, (x - 1.5) * 10, (y > 4.5).astype("float32"), epochs=30, verbose=0)
    assert (finding()["cause"], finding()["layer"]) == ("loss", None), finding()["message"]


class Traced(faults.Loans):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


def test_a_generators_row_is_found_inside_the_models_own_tf_function(workdir, finding):
    def batches():
        x, y = table(r87c1=0)
        for start in range(0, 200, 20):
            yield x[start : start + 20], y[start : start + 20]

    fit(compiled(Traced(1)), batches(), steps_per_epoch=10, verbose=0)
    assert verdict(finding()) == ("rows", "ratio", [{"file": None, "line": None, "batch_row": 7}])
    assert finding()["step"] == 5


def test_one_update_that_overflows_an_exponential_is_a_fault_of_the_rate(workdir, finding):
    layers = [keras.layers.Dense(8, kernel_initializer="zeros"), keras.layers.Dense(1, "exponential")]
    model = compiled(keras.Sequential(layers), keras.optimizers.Adam(10.0), "poisson")
    fit(model, *table(), verbose=0)
    assert (finding()["cause"], finding()["step"], finding()["rows"]) == ("learning_rate", 2, [])


def test_a_row_is_found_in_a_stream_whose_earlier_batches_are_gone(workdir, finding, monkeypatch):
    monkeypatch.setattr("orchestrator.workloads.script.fit.past_batches._MOST_BYTES", 0)
    data = tf.data.Dataset.from_tensor_slices(table(r190c1=0)).batch(4)
    fit(compiled(faults.Loans(1)), data, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert (*verdict(finding()), finding()["step"]) == ("rows", "ratio", [190], 48)
    assert "The replay left out 46 batches after step 0" in finding()["message"]


@pytest.mark.parametrize(
    ("options", "overrides", "why"),
    [({"run_eagerly": True}, [], "Keras's own loop"), ({}, ["trainer.shards=2"], "workers or shards")],
)
def test_a_fit_that_cannot_be_replayed_says_so(workdir, finding, options, overrides, why):
    model = compiled(faults.linear(1), **options)
    fit(model, *table(r87c1=np.nan), batch_size=100, verbose=0, overrides=overrides)
    assert verdict(finding()) == ("unknown", None, [])
    assert f"{why} cannot be replayed" in finding()["message"]


def test_a_rate_that_a_callback_raises_in_mid_epoch_is_replayed(workdir, finding):
    model = compiled(faults.linear(1), keras.optimizers.SGD(0.001))
    raises = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 9 and model.optimizer.learning_rate.assign(1.0)
    )
    fit(model, *table(), batch_size=4, verbose=0, callbacks=[raises])
    assert (finding()["cause"], finding()["step"] > 10) == ("learning_rate", True), finding()["message"]
