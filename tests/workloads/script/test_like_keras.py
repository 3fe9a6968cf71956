"""Less usual ways to call `fit` mean in our engine what they mean in Keras."""

import queue
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.workloads.script.fit.read_ahead import ReadAhead, allowed_read_ahead
from tests.runs import curve, run_info

X = np.random.default_rng(0).normal(size=(44, 3)).astype("float32")
Y = X.sum(axis=1)
QUIET = {"verbose": 0, "shuffle": False}
pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out")


def linear(optimizer="sgd", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="body"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def our_fit(model, *arguments, **named):
    return orchestrator.fit(model, *arguments, **named, overrides=["trainer.fast_paths=false"])


def under_both(program):
    """Return what `program(fit)` gives with our `fit` and with Keras's."""
    return program(our_fit), program(lambda model, *arguments, **named: model.fit(*arguments, **named))


def weights_of(model):
    return [each.tobytes() for each in model.get_weights()]


class BatchNumbers(keras.callbacks.Callback):
    def __init__(self):
        self.calls = []

    def on_train_batch_begin(self, batch, logs=None):
        self.calls.append(("begin", batch))

    def on_train_batch_end(self, batch, logs=None):
        self.calls.append(("end", batch, logs["loss"]))

    def on_test_batch_begin(self, batch, logs=None):
        self.calls.append(("test begin", batch))

    def on_test_batch_end(self, batch, logs=None):
        self.calls.append(("test end", batch, logs["loss"]))


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)},
    "an unknown length": lambda: {
        "x": batches().filter(lambda *_: True),
        "validation_data": batches().filter(lambda *_: True),
    },
    "steps that are no multiple": lambda: {"x": batches().repeat(), "steps_per_epoch": 4},
}


@pytest.mark.parametrize("data", DATA)
def test_batch_hooks_are_called_once_for_each_execution(data, workdir):
    def program(fit):
        model = linear(steps_per_execution=3)
        numbers = BatchNumbers()
        history = fit(model, **DATA[data](), epochs=2, callbacks=[numbers], **QUIET)
        return numbers.calls, history.history, weights_of(model)

    ours, theirs = under_both(program)
    assert ours == theirs


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_a_multi_optimizer_trains(workdir):
    def program(fit):
        rules = keras.optimizers.OptimizerMap(
            keras.optimizers.SGD(0.1), {".*body/.*": keras.optimizers.Adam()}
        )
        model = linear(keras.optimizers.MultiOptimizer(rules))
        return fit(model, X, Y, epochs=2, **QUIET).history, weights_of(model)

    ours, theirs = under_both(program)
    assert ours == theirs


@pytest.mark.slow
def test_a_fit_under_a_strategy_that_the_engine_does_not_take_is_tracked(workdir):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = linear(keras.optimizers.SGD(0.25))
    history = our_fit(model, X, Y, epochs=2, **QUIET)
    assert curve(history.run.id, "train/learning_rate") == [(2, 0.25), (4, 0.25)]


def test_a_generator_that_reads_the_model_sees_every_step_before_its_batch(workdir):
    model = linear()
    steps_seen = []

    def from_the_model():
        while True:
            steps_seen.append(int(model.optimizer.iterations.numpy()))
            yield X[:4], Y[:4]

    our_fit(model, from_the_model(), steps_per_epoch=40, epochs=2, **QUIET)
    assert steps_seen[2:] == list(range(2, 80))  # `fit` itself takes the first two before it trains


def test_a_step_that_calls_python_can_stop_the_training_at_once(workdir):
    def stop_at_the_sixth():
        steps.append(True)
        model.stop_training = len(steps) >= 6
        return 0.0

    steps = []
    model = linear(metrics=[lambda *_: tf.reshape(tf.py_function(stop_at_the_sixth, [], tf.float32), [])])
    our_fit(model, X, Y, batch_size=1, **QUIET)
    assert int(model.optimizer.iterations) == 6


def test_the_batches_before_a_generators_error_are_trained_on(workdir):
    def failing():
        yield from [(X[:4], Y[:4])] * 21
        raise OSError("the file is gone")

    model = linear()
    with pytest.raises(OSError, match="the file is gone"):
        our_fit(model, failing(), **QUIET)
    assert int(model.optimizer.iterations) == 21


def test_data_is_read_far_ahead_only_where_nothing_can_tell():
    model = linear()
    kernel = model.weights[0]
    flip = keras.layers.RandomFlip()

    class Holder:
        def __init__(self, held):
            self.held = {"deep": [held]}

    def allowed(maker, step_calls_python=False):
        return allowed_read_ahead([maker], model, step_calls_python)

    assert allowed(Holder([X, flip, np.random.default_rng(0), lambda: np.load("x")])) is ReadAhead.FAR
    for held in (model.predict, model.optimizer, lambda: kernel, tf.function(lambda x: model(x))):
        assert allowed(Holder(held)) is ReadAhead.NONE
    assert allowed(Holder(lambda: globals()["model"])) is ReadAhead.ONE
    assert allowed(Holder(X), step_calls_python=True) is ReadAhead.ONE

    results = queue.Queue()
    actor = threading.Thread(target=lambda: results.get())
    actor.start()
    try:
        assert allowed(Holder(X)) is ReadAhead.ONE
    finally:
        results.put(None)
        actor.join()


def test_runs_compare_if_their_datasets_validate_on_the_same_targets(workdir):
    def rows_of(targets, size):
        held_out = tf.data.Dataset.from_tensor_slices((X, targets)).shuffle(44, seed=size).batch(size)
        history = our_fit(linear(), X, Y, validation_data=held_out, **QUIET)
        return run_info(history.run.id).tags["validation_fingerprint"]

    assert rows_of(Y, 44) == rows_of(Y, 22) != rows_of(Y + 1, 44)


@pytest.mark.parametrize("changed", ["a slope", "a patience", "a schedule's closure"])
def test_another_setting_of_a_layer_or_a_callback_is_another_run(changed, workdir, capsys):
    def call(values, leaves):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(2), keras.layers.LeakyReLU(values["a slope"]), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile("sgd", "mse")
        decay = values["a schedule's closure"]
        callbacks = [
            keras.callbacks.EarlyStopping("loss", patience=values["a patience"]),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * decay**epoch),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: next(leaves)),
        ]
        return orchestrator.fit(model, X, Y, epochs=2, callbacks=callbacks, **QUIET)

    first = {"a slope": 0.5, "a patience": 3, "a schedule's closure": 0.5}
    with pytest.raises(StopIteration):
        call(first, iter([]))
    history = call(first | {changed: first[changed] * 2}, iter(range(9)))
    assert history.run.name == "fit-2"
    assert "not_bit_exact" not in run_info(history.run.id).tags
    cause = {
        "a slope": "the model, loss or optimizer",
        "a patience": "EarlyStopping#1.patience changed",
        "a schedule's closure": "LearningRateScheduler#2.schedule.decay changed",
    }
    assert f"Starting anew: {cause[changed]}" in capsys.readouterr().err
