"""Steps, callbacks and validation data that go their own way give what they give in Keras."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback

import orchestrator
from orchestrator.engine.loop import Loop
from orchestrator.errors import UserError
from orchestrator.workloads.script.fit.call import FitCall
from tests.runs import run_info
from tests.workloads.script.test_like_keras import QUIET, X, Y, linear, our_fit, under_both, weights_of


def train(fit, model, *data, **options):
    history = fit(model, *data, epochs=2, **options, **QUIET)
    return history.history, weights_of(model)


class Jittered(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = slice(4 * index, 4 * index + 4)
        return X[rows] + np.random.rand(4, 3).astype("float32"), Y[rows]


def steps_of_one_name(fit):
    model = linear()
    model.train_step = functools.partial(model.train_step)
    model.test_step = functools.partial(model.test_step)
    return train(fit, model, X, Y, batch_size=11, validation_data=(X, Y))


def random_validation_data(fit):
    return train(fit, linear(), Jittered(), validation_data=Jittered()), np.random.rand()


def validation_data_made_from_the_model(fit):
    model = linear()

    def labelled():
        while True:
            yield X, Y * float(model.optimizer.iterations.numpy())

    history = fit(model, X, Y, validation_data=labelled(), validation_steps=2, **QUIET)
    return history.history


def sparse_validation_data(fit):
    batches = ((tf.sparse.from_dense(X[:rows]), Y[:rows]) for rows in (4, 5, 6))
    return fit(linear(), X, Y, validation_data=batches, **QUIET).history


def a_callback_that_writes_to_the_arrays(fit):
    targets = Y.copy()
    erase = LambdaCallback(on_epoch_end=lambda *_: targets.fill(0))
    return train(fit, linear(), X, targets, validation_data=(X, targets), callbacks=[erase])


def a_value_that_the_first_batch_hook_sets(fit):
    model = linear()
    model.share = 1.0
    step = model.train_step
    model.train_step = lambda batch: step((batch[0], batch[1] * model.share))
    anneal = LambdaCallback(on_train_batch_begin=lambda *_, **__: setattr(model, "share", 0.25))
    return train(fit, model, X, Y, callbacks=[anneal])


def a_hook_that_is_added_later(fit):
    callback = keras.callbacks.Callback()
    hook = mock.Mock()
    callback.on_epoch_end = lambda *_: setattr(callback, "on_train_batch_begin", hook)
    train(fit, linear(), X, Y, callbacks=[callback])
    return hook.call_args_list


def logs_that_are_no_numbers(fit):
    model = linear()
    step = model.train_step
    model.train_step = lambda batch: step(batch) | {"absent": None, "rows": tf.ragged.stack([batch[1]])}
    number = LambdaCallback(on_epoch_end=lambda _, logs: logs.update({7: 0.5}))
    history, _ = train(fit, model, X, Y, callbacks=[number])
    return repr(history)


def validation_that_is_stopped_at_once(fit):
    model = linear()
    stop = LambdaCallback(on_test_begin=lambda _: setattr(model, "stop_evaluating", True))
    return train(fit, model, X, Y, validation_data=(X, Y), callbacks=[stop])


def no_rows(fit):
    return train(fit, linear(), X[:0], Y[:0])


SLOW_PROGRAMS = [
    validation_data_made_from_the_model,
    sparse_validation_data,
    a_callback_that_writes_to_the_arrays,
    a_value_that_the_first_batch_hook_sets,
    a_hook_that_is_added_later,
    logs_that_are_no_numbers,
    validation_that_is_stopped_at_once,
    no_rows,
]


@pytest.mark.parametrize(
    "program",
    [
        steps_of_one_name,
        random_validation_data,
        *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_PROGRAMS),
    ],
)
def test_the_result_is_that_of_keras(program, workdir):
    ours, theirs = under_both(program)
    assert ours == theirs


def change_loss(model):
    model.compile("sgd", "mae")
    model.make_train_function()


def test_a_call_whose_train_function_may_change_is_left_to_keras():
    class Thawing(keras.Sequential):
        def thaw(self):
            change_loss(self)

    class Thaws(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.thaw()

    model = Thawing([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.make_train_function()
    assert (
        FitCall(callbacks=[LambdaCallback(on_epoch_end=lambda *_: model.summary())]).obstacle(model) is None
    )
    assert FitCall(callbacks=[Thaws()]).obstacle(model) == "Thaws compiles the model again"

    original = model.train_function
    model.train_function = functools.wraps(original)(lambda batches: original(batches))
    assert FitCall().obstacle(model) == "the model has its own train_function"


@pytest.mark.slow
def test_a_model_that_is_compiled_again_unforeseen_does_not_go_on_with_its_old_step(workdir):
    model = linear()
    compiles = LambdaCallback(on_epoch_end=lambda *_: model.compile("sgd", "mae"))
    with pytest.raises(UserError, match="A callback compiled the model again"):
        train(our_fit, model, X, Y, callbacks=[compiles])


@pytest.mark.slow
@pytest.mark.parametrize("last_step", [2, 8])
def test_a_warm_up_and_random_validation_data_resume_exactly(last_step, workdir):
    class WarmUp(keras.callbacks.Callback):
        steps = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.steps += 1
            self.model.optimizer.learning_rate.assign(self.steps / 1000)

    def call():
        model = linear()
        options = {"validation_data": Jittered(), "epochs": 4, "callbacks": [WarmUp()], **QUIET}
        history = orchestrator.fit(model, Jittered(), overrides=["checkpoint.every_steps=1"], **options)
        return run_info(history.run.id).tags, history.history, weights_of(model)

    advance = Loop._advance

    def advance_or_leave(loop, feeder, progress):
        if progress.step == last_step:
            raise KeyboardInterrupt
        advance(loop, feeder, progress)

    with mock.patch.object(Loop, "_advance", advance_or_leave), pytest.raises(KeyboardInterrupt):
        call()
    tags, *resumed = call()
    _, *whole = call()
    assert tags["resumed_at_steps"] == f"[{last_step}]"
    assert "not_bit_exact" not in tags
    assert resumed == whole
