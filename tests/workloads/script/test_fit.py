"""`orchestrator.fit` against Keras's own `fit`, and against itself across an interruption."""

import os
import time
import tracemalloc
import warnings

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.compat.keras_fit import traces_once_for_all_shapes
from orchestrator.engine.loop import Loop
from orchestrator.errors import UserError
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from tests.runs import curve, run_info

X = np.random.default_rng(0).normal(size=(44, 3))
Y = (X.sum(axis=1) > 0).astype("float32")


def pairs():
    return tf.data.Dataset.from_tensor_slices((X.astype("float32"), Y))


def model_with(optimizer="adam", dtype=None, **options):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(4, dtype=dtype), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input([3]), *hidden, keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer() if callable(optimizer) else optimizer, "binary_crossentropy", **options)
    return model


def everything(model, history):
    variables = [*model.variables, *model.optimizer.variables]
    return [each.numpy().tobytes() for each in variables], history.history, history.epoch, history.params


class Hooks(keras.callbacks.Callback):
    """Notes every call, and stops in the middle of the second epoch."""

    def __init__(self):
        self.calls = []
        for name in (name for name in dir(keras.callbacks.Callback) if name.startswith(("on_t", "on_e"))):
            setattr(self, name, lambda *given, name=name, logs=None: self.note(name, *given, logs))

    def note(self, name, *given):
        self.calls.append((name, *(each for each in given if each is not None)))
        if name == "on_train_batch_end" and len(self.calls) > 30:
            self.model.stop_training = True


def generator():
    for start in range(0, 40, 4):
        yield X[start : start + 4], Y[start : start + 4]


CALLS = {
    "a DataFrame and a Series": lambda: {"x": pd.DataFrame(X), "y": pd.Series(Y), "validation_split": 0.25},
    "steps that do not divide the arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "steps_per_epoch": 4},
    "a dataset that runs out at an epoch's end": lambda: {
        "x": pairs().batch(11).filter(lambda *_: True),
        "steps_per_epoch": 2,
        "epochs": 4,
    },
    "a shuffled dataset and class weights": lambda: {
        "x": pairs().shuffle(44, seed=1).batch(8),
        "class_weight": {1: 3},
    },
    "steps as a tensor": lambda: {"x": pairs().batch(4), "steps_per_epoch": pairs().batch(4).cardinality()},
    "a callback that logs a report": lambda: {
        "x": X,
        "y": Y,
        "callbacks": keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: logs.update(report={"a": 1})
        ),
    },
    "a generator, from a later epoch": lambda: {"x": generator(), "steps_per_epoch": 3, "initial_epoch": 1},
    "weighted validation at chosen epochs": lambda: {
        "x": X,
        "y": Y,
        "validation_data": (X, Y, Y + 1),
        "validation_freq": [1, 3],
        "validation_steps": 2,
        "validation_batch_size": 5,
    },
}


def assert_same_as_keras(make_model, make_call):
    ours, theirs = make_model(), make_model()
    usual = {"epochs": 3, "shuffle": False, "verbose": 0}
    with warnings.catch_warnings(action="ignore"):
        history = orchestrator.fit(ours, **usual | make_call(), overrides=["trainer.fast_paths=false"])
        assert everything(ours, history) == everything(theirs, theirs.fit(**usual | make_call()))


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_the_bits_and_the_history_of_fit(name, workdir):
    if "runs out" in name and traces_once_for_all_shapes():
        pytest.skip("this Keras runs a part of the step that finds no batch")
    assert_same_as_keras(model_with, CALLS[name])


@pytest.mark.slow
def test_mixed_precision_gives_the_bits_of_fit(workdir):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())

    assert_same_as_keras(lambda: model_with(scaled, "mixed_float16"), lambda: {"x": X, "y": Y})


def test_callbacks_get_the_calls_and_the_logs_that_fit_gives_them(workdir, capsys):
    made = []

    def call():
        made.append(Hooks())
        return {"x": X, "y": Y, "batch_size": 8, "validation_data": (X, Y), "callbacks": made[-1:]}

    assert_same_as_keras(model_with, call)
    assert made[0].calls == made[1].calls
    assert "Hooks gets every batch" in capsys.readouterr().err


def test_the_fast_paths_learn_the_same_and_leave_the_optimizer_as_it_was(workdir):
    ours, theirs = model_with(), model_with()
    orchestrator.fit(ours, X, Y, epochs=3, shuffle=False, verbose=0)
    theirs.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)
    assert ours.get_weights()[0].tobytes() != theirs.get_weights()[0].tobytes()
    assert "update_step" not in vars(ours.optimizer)


def test_a_call_that_the_engine_cannot_take_is_tracked_in_keras_with_the_reason(workdir, capsys):
    history = orchestrator.fit(model_with(run_eagerly=True), X, Y, epochs=2, verbose=0)
    assert "in Keras's own loop, because the model runs eagerly" in capsys.readouterr().err
    assert curve(history.run.id, "train/loss") == list(zip([2, 4], history.history["loss"], strict=True))


@pytest.fixture
def interrupt(monkeypatch):
    def interrupted(*arguments, **named):
        advance = Loop._advance

        def advance_or_leave(loop, feeder, progress):
            if progress.step >= 14:
                raise KeyboardInterrupt
            advance(loop, feeder, progress)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Loop, "_advance", advance_or_leave)
            orchestrator.fit(*arguments, **named)

    return interrupted


OPTIONS = {"batch_size": 8, "epochs": 4, "verbose": 0, "overrides": ["checkpoint.every_steps=7"]}


def test_the_same_call_continues_and_a_log_that_is_appended_to_has_each_epoch_once(workdir, interrupt):
    def logger(name):
        (workdir / name).exists() or (workdir / name).write_text("earlier\n")
        return [keras.callbacks.CSVLogger(name, append=True)]

    interrupt(model_with(), X, Y, callbacks=logger("resumed.csv"), **OPTIONS)
    resumed, whole = model_with(), model_with()
    history = orchestrator.fit(resumed, X, Y, callbacks=logger("resumed.csv"), **OPTIONS)
    assert run_info(history.run.id).tags["resumed_at_steps"] == "[14]"
    reference = orchestrator.fit(whole, X, Y, callbacks=logger("whole.csv"), **OPTIONS)
    assert everything(resumed, history) == everything(whole, reference)
    assert (workdir / "resumed.csv").read_bytes() == (workdir / "whole.csv").read_bytes()


def test_state_that_no_checkpoint_can_hold_is_named_and_the_run_is_not_called_exact(
    workdir, interrupt, capsys
):
    class Tabulates(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.table = pa.table({"loss": [logs["loss"]]})

    interrupt(model_with(), X, Y, callbacks=[Tabulates()], **OPTIONS)
    assert "a checkpoint cannot hold Tabulates#1.table" in capsys.readouterr().err
    history = orchestrator.fit(model_with(), X, Y, callbacks=[Tabulates()], **OPTIONS)
    assert "Tabulates#1.table could not be restored" in run_info(history.run.id).tags["not_bit_exact"]


def test_a_callbacks_tables_keep_the_rows_from_before_an_interruption(workdir, interrupt):
    class Tabulates(keras.callbacks.Callback):
        def __init__(self):
            self.deadline = time.time() + 3600
            self.filled = pd.DataFrame(columns=["loss", "note"])

        def on_epoch_end(self, epoch, logs):
            self.filled.loc[epoch] = logs["loss"], f"{epoch}번째"
            self.latest = pd.concat([getattr(self, "latest", None), pd.DataFrame([logs | {"kind": "가"}])])

    interrupt(model_with(), X, Y, callbacks=[Tabulates()], **OPTIONS)
    resumed, whole = Tabulates(), Tabulates()
    history = orchestrator.fit(model_with(), X, Y, callbacks=[resumed], **OPTIONS)
    assert run_info(history.run.id).tags["resumed_at_steps"] == "[14]"
    assert "not_bit_exact" not in run_info(history.run.id).tags
    orchestrator.fit(model_with(), X, Y, callbacks=[whole], **OPTIONS)
    pd.testing.assert_frame_equal(resumed.filled, whole.filled)
    pd.testing.assert_frame_equal(resumed.latest, whole.latest)


def test_a_setting_that_a_begin_hook_reads_belongs_to_the_run(workdir, interrupt, monkeypatch, capsys):
    class WarmsUp(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.factor = float(os.environ["FACTOR"])
            self.measured = time.process_time() % 1

    monkeypatch.setenv("FACTOR", "1")
    interrupt(model_with(), X, Y, callbacks=[WarmsUp()], **OPTIONS)
    monkeypatch.setenv("FACTOR", "0.5")
    assert orchestrator.fit(model_with(), X, Y, callbacks=[WarmsUp()], **OPTIONS).run.name == "fit-2"
    assert "Starting anew: WarmsUp#1.factor changed" in capsys.readouterr().err


def test_batches_that_differ_only_in_a_later_epoch_are_noticed(workdir, interrupt):
    def batches(shift):
        for number in range(99):
            yield X[:8] + shift * (number > 11), Y[:8]

    options = OPTIONS | {"batch_size": None, "steps_per_epoch": 6, "shuffle": False}
    interrupt(model_with(), batches(0), **options)
    with pytest.raises(UserError, match="the training data of call 1 of fit changed"):
        orchestrator.fit(model_with(), batches(1), **options)
    assert orchestrator.fit(model_with(), batches(1), **options).run.name == "fit-2"


def test_another_loss_is_another_run(workdir, interrupt, capsys):
    interrupt(model_with(), X, Y, **OPTIONS)
    model = model_with()
    model.compile("adam", "mse")
    assert orchestrator.fit(model, X, Y, **OPTIONS).run.name == "fit-2"
    assert "Starting anew: the model, loss or optimizer of call 1 of fit changed" in capsys.readouterr().err


def test_generators_that_share_numpys_global_state_resume_exactly(workdir, interrupt):
    def drawn():
        while True:
            rows = np.random.randint(44, size=8)
            yield X[rows], Y[rows]

    def call():
        sampling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.rand())
        lengths = {"steps_per_epoch": 6, "validation_steps": 2, "batch_size": None, "shuffle": False}
        return OPTIONS | lengths | {"x": drawn(), "validation_data": drawn(), "callbacks": [sampling]}

    interrupt(model_with(), **call())
    outcomes = []
    for _ in ("resumed", "whole"):
        model = model_with()
        history = orchestrator.fit(model, **call())
        outcomes.append((everything(model, history), np.random.rand()))
        assert "not_bit_exact" not in run_info(history.run.id).tags
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_a_models_own_fit_is_called_and_its_arrays_are_not_copied_whole(workdir):
    class Fixed(keras.Sequential):
        def fit(self, x, rounds):
            return super().fit(x, x[:, 0], epochs=rounds, validation_split=0.1, verbose=0)

    model, x = Fixed([keras.layers.Dense(1)]), np.zeros((20_000, 2000))
    model.compile("sgd", "mse")
    tracemalloc.start()
    try:
        history = orchestrator.fit(model, x, rounds=1)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 3  # a float32 copy would take half
    finally:
        tracemalloc.stop()
    assert history.run.steps == 563


def test_a_schedule_needs_no_config(workdir):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * 0.5 ** tf.cast(step, "float32")

    model = model_with(lambda: keras.optimizers.SGD(Halving()))
    orchestrator.fit(model, X, Y, epochs=2, verbose=0)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.1 / 16)


def test_the_file_of_each_model_checkpoint_is_put_back(workdir):
    model = model_with()
    savers = [keras.callbacks.ModelCheckpoint(f"{n}.weights.h5", save_weights_only=True) for n in "ab"]
    callbacks = KerasCallbacks(model, savers, keras.callbacks.Callback(), verbose=0, epochs=1, steps=1)
    callbacks.all.on_train_begin()
    with callbacks.watching(workdir), callbacks.noting_saves():
        callbacks.all.on_epoch_end(0, {})
    saved, state = {file: file.read_bytes() for file in workdir.glob("*.h5")}, callbacks.state()
    for file in saved:
        file.write_text("a later fold's")
    callbacks.restore(state)
    assert [file.read_bytes() == content for file, content in saved.items()] == [True, True]
