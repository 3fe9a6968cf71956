"""The private parts of Keras that we use. A failure here means that Keras has changed them."""

import importlib
import inspect

import keras
import pytest
import tensorflow as tf

from orchestrator.compat import keras as compat
from orchestrator.compat import keras_import


def test_layers_are_found_at_any_depth():
    dense = keras.layers.Dense(1)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert compat.layers_of(outer) == [outer, inner, dense]


def test_a_layers_own_variables_are_those_that_keras_saves_for_it():
    layer, saved = keras.layers.BatchNormalization(moving_mean_initializer="uniform"), {}
    model = keras.Sequential([keras.Input([2]), layer])
    layer.save_own_variables(saved)
    own = [variable.numpy().tolist() for variable in compat.own_variables(layer)]
    assert own == [value.numpy().tolist() for value in saved.values()]
    assert compat.own_variables(model) == []


def test_a_keras_variable_holds_a_tensorflow_variable():
    variable = keras.Variable(1.0)
    compat.backend_variable(variable).assign(2.0)
    assert variable.numpy() == 2


def test_the_learning_rate_is_a_variable_unless_it_is_a_schedule():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5))
    compat.rate_variable(optimizer).assign(0.25)
    assert float(optimizer.learning_rate) == 0.25
    assert compat.rate_variable(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))) is None


def test_adams_moments_are_found_in_their_order():
    variable, optimizer = keras.Variable(1.0), keras.optimizers.Adam(beta_1=0.5, beta_2=0.75)
    optimizer.apply([tf.constant(4.0)], [variable])
    assert [moment.numpy() for moment in compat.adam_moments(optimizer, variable)] == [2, 4]


def test_keras_sums_gradients_through_the_method_that_we_replace():
    optimizer, variable = keras.optimizers.SGD(), keras.Variable(1.0)
    assert not compat.expects_summed_gradients(optimizer)
    compat.expect_summed_gradients(optimizer)
    assert compat.expects_summed_gradients(optimizer)
    calls = []
    optimizer._all_reduce_sum_gradients = lambda pairs: calls.append(1) or pairs
    optimizer.apply([tf.constant(1.0)], [variable])
    assert calls == [1]


@pytest.mark.parametrize("frequency", [None, 2])
def test_our_accumulation_gives_the_weights_that_keras_gives(frequency):
    def trained(change):
        optimizer = keras.optimizers.SGD(
            0.5,
            clipvalue=2.5,
            weight_decay=0.1,
            use_ema=True,
            ema_overwrite_frequency=frequency,
            gradient_accumulation_steps=2,
        )
        variable = keras.Variable(1.0)
        change(optimizer)
        for gradient in (1.0, 2.0, 3.0, 4.0):
            optimizer.apply([tf.constant(gradient)], [variable])
        return [each.numpy() for each in (variable, *optimizer.variables)]

    assert trained(compat.expect_summed_gradients) == trained(lambda _: None)


def test_a_loss_is_divided_among_replicas_unless_we_say_otherwise(monkeypatch):
    class TwoReplicas:
        num_replicas_in_sync = 2

    monkeypatch.setattr(tf.distribute, "get_strategy", TwoReplicas)
    loss = keras.losses.MeanSquaredError()
    with compat.undivided_losses():
        assert loss(tf.zeros([1, 1]), tf.ones([1, 1])) == 1
    assert loss(tf.zeros([1, 1]), tf.ones([1, 1])) == 0.5


@pytest.mark.parametrize(("module", "names"), keras_import._OPTIONAL_IMPORTS.items())
def test_the_modules_whose_imports_we_defer_still_tolerate_a_missing_library(module, names):
    source = inspect.getsource(importlib.import_module(module))
    if not any(library in source for library in keras_import._LIBRARIES):
        pytest.skip("in this Keras the module imports none of them")
    assert "except ImportError" in source
    assert all(f"{name} = None" in source for name in names)
