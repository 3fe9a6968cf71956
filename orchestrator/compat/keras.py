"""Keras's private names. `tests/engine/sharding/` fails if their meaning changes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches, permanent

_this_thread = threading.local()


def replace_optimizer_methods(optimizer: keras.Optimizer, **methods: Callable) -> Patches:
    """Give one optimizer these methods, until the returned patches are closed or else for its life."""
    patches = Patches()
    for name, method in methods.items():
        patches.replace(optimizer, name, method)
    return patches


def expect_summed_gradients(optimizer: keras.Optimizer) -> None:
    """Make `optimizer` apply the gradients that each replica gives it as they are, without summing them."""
    features.REPLICAS.require()
    replace_optimizer_methods(optimizer, _all_reduce_sum_gradients=list)
    if optimizer.gradient_accumulation_steps:
        apply = _accumulate_or_update
    elif optimizer.use_ema and optimizer.ema_overwrite_frequency:
        apply = _update_with_averages
    else:
        return
    features.ACCUMULATION_ON_REPLICAS.require()
    replace_optimizer_methods(optimizer, _backend_apply_gradients=functools.partial(apply, optimizer))


def expects_summed_gradients(optimizer: keras.Optimizer) -> bool:
    """Return whether `expect_summed_gradients` was called on `optimizer`."""
    return "_all_reduce_sum_gradients" in vars(optimizer)


def _accumulate_or_update(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable]
) -> None:
    """Apply Keras's `gradient_accumulation_steps`, with the branch taken once for all replicas.

    Keras branches inside each replica, where TensorFlow forbids the update of a mirrored variable.
    """
    steps = optimizer.gradient_accumulation_steps
    totals = [optimizer._accumulated_gradients[optimizer._get_variable_index(each)] for each in variables]

    def accumulate(gradients: Sequence[tf.Tensor]) -> None:
        optimizer._backend_increment_gradient_accumulators(gradients, totals)

    def update(gradients: Sequence[tf.Tensor]) -> None:
        means = [(gradient + total) / steps for gradient, total in zip(gradients, totals, strict=True)]
        _update(optimizer, means, variables)
        optimizer._backend_reset_gradient_accumulators()

    def branch(strategy: Any, gradients: Sequence[Any]) -> None:
        on_replicas = functools.partial(strategy.extended.call_for_each_replica, args=(gradients,))
        is_due = (optimizer._iterations + 1) % steps == 0
        tf.cond(is_due, lambda: on_replicas(update), lambda: on_replicas(accumulate))

    tf.distribute.get_replica_context().merge_call(branch, args=(gradients,))
    if optimizer.use_ema:
        _update_averages(optimizer)


def _update_with_averages(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable]
) -> None:
    """Update without accumulation. In Keras 3.13, `ema_overwrite_frequency` fails on replicas."""
    _update(optimizer, gradients, variables)
    _update_averages(optimizer)


def _update(optimizer: keras.Optimizer, gradients: Sequence, variables: Sequence) -> None:
    clipped = optimizer._clip_gradients(gradients)
    optimizer._apply_weight_decay(variables)
    optimizer._backend_update_step(clipped, variables, optimizer.learning_rate)


def _update_averages(optimizer: keras.Optimizer) -> None:
    variables = optimizer._trainable_variables

    def overwrite_when_due(_strategy: Any) -> None:
        is_due = (optimizer.iterations + 1) % optimizer.ema_overwrite_frequency == 0
        tf.cond(is_due, lambda: optimizer.finalize_variable_values(variables), lambda: None)

    optimizer._update_model_variables_moving_average(variables)
    if optimizer.ema_overwrite_frequency:
        tf.distribute.get_replica_context().merge_call(overwrite_when_due)


@contextlib.contextmanager
def undivided_losses() -> Iterator[None]:
    """Have a `keras.Loss` give its rows' mean on this thread, undivided by the number of replicas."""
    _make_loss_division_optional()
    _this_thread.is_undivided = True
    try:
        yield
    finally:
        _this_thread.is_undivided = False


@functools.cache
def _make_loss_division_optional() -> None:
    features.REPLICAS.require()
    from keras.src.losses import loss as loss_module

    def divide(original: Callable, loss: tf.Tensor) -> tf.Tensor:
        if getattr(_this_thread, "is_undivided", False):
            return loss
        return original(loss)

    # Replaced once and switched by thread, because each replica is traced on a thread of its own.
    permanent.intercept(loss_module, "scale_loss_for_distribution", divide)


def layers_of(*models: keras.Layer) -> list[keras.Layer]:
    """Return the models, and every layer in them at any depth."""
    if features.LAYER_LISTS.is_usable():
        return [layer for model in models for layer in model._flatten_layers()]
    return [layer for model in models for layer in _walk_layers(model)]


def _walk_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the layers in Keras's order: depth first, and the last sublayer first."""
    found: dict[int, keras.Layer] = {}
    waiting = [model]
    while waiting:
        layer = waiting.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            waiting += _sublayers(layer)
    return list(found.values())


def _sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        return layer.layers
    return list({id(each): each for each in _layers_in(vars(layer))}.values())


def _layers_in(value: Any) -> Iterator[keras.Layer]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, dict):
        yield from _layers_in(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for each in value:
            yield from _layers_in(each)


def rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """Return the variable that holds the learning rate, or None if the optimizer has a schedule."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if features.RATE_VARIABLE.is_usable():
        rate = inner._learning_rate
    else:
        rate = inner.learning_rate  # which calls a schedule, perhaps a function of the user's
    return rate if isinstance(rate, keras.Variable) else None


def adam_moments(optimizer: keras.Optimizer, variable: Any) -> tuple[tf.Variable, tf.Variable] | None:
    """Return Adam's first and second moments of `variable`, or None if this Keras keeps them elsewhere."""
    if not features.FUSED_ADAM.is_usable() or not hasattr(optimizer, "_momentums"):
        return None
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index].value, optimizer._velocities[index].value


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return a layer's variables without those of its sublayers, in the order that Keras saves them."""
    if features.LAYER_LISTS.is_usable():
        return layer._trainable_variables + layer._non_trainable_variables
    of_sublayers = {id(weight) for sublayer in _sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.weights if id(weight) not in of_sublayers]


def backend_variable(variable: keras.Variable) -> tf.Variable:
    """Return the TensorFlow variable inside. The public `value` is a cast copy under mixed precision."""
    if features.INNER_VARIABLES.is_usable():
        return variable._value
    return variable.value


# What Keras's own callbacks make for themselves when they need it, such as open files.
CALLBACK_RESOURCES = {
    keras.callbacks.Callback: {"_model", "params"},
    keras.callbacks.CSVLogger: {"writer", "csv_file"},
    keras.callbacks.TensorBoard: {
        "_writers",
        "_summary_module",
        "_prev_summary_state",
        "_batch_trace_context",
    },
}


def global_seed_generator(create: bool = False) -> Any:
    """Return the generator of unseeded `keras.random`, or None if it is not made yet or out of reach."""
    if not features.GLOBAL_GENERATORS.is_usable():
        return None
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator

    if create:
        return seed_generator.global_seed_generator()
    return global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
