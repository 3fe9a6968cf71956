"""How far a script's data may be read ahead of its model without the script being able to tell.

Keras keeps a few batches in hand, and we would keep up to a thousand. That changes what a generator yields if
it reads the model, as in hard mining, self-training and reinforcement learning.
"""

import enum
import gc
import sys
import threading
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.analysis.script import runs_users_code
from orchestrator.compat.keras import backend_variable, layers_of
from orchestrator.engine.python_state.object_graph import (
    is_users_class,
    is_users_function,
    is_users_module,
    names_in,
    reachable,
)

_NOT_ENTERED = (types.ModuleType, type, np.ndarray, tf.Graph, threading.Thread, types.FrameType)
# With these, code can reach an object without naming it.
_REFLECTION = frozenset({"globals", "eval", "exec", "modules", "import_module", "__import__", "currentframe"})


class ReadAhead(enum.Enum):
    FAR = "many blocks, since nothing can tell"
    ONE = "the next batch while a step runs, since something might tell"
    NONE = "each batch after the step before it, since it is made from the model"


def allowed_read_ahead(makers: Sequence[Any], model: keras.Model, step_calls_python: bool) -> ReadAhead:
    """Follow all that the makers of the batches refer to, and see whether training changes any of it.

    Args:
        makers: What `FitSource.makers` returns.
        step_calls_python: Whether the training step calls back into Python, where it may change anything.
            It may set `stop_training` too, so its blocks have one step whatever the data.
    """
    is_unclear = step_calls_python
    if makers:
        trained = _trained_objects(model)
        has_unknown_maker = any(maker is None for maker in makers)
        is_unclear = is_unclear or has_unknown_maker or _has_threads_of_its_own()
        for value in reachable(makers, _referents):
            if id(value) in trained:
                return ReadAhead.NONE
            is_unclear = is_unclear or _hides_what_it_uses(value)
    if is_unclear:
        return ReadAhead.ONE
    return ReadAhead.FAR


def _trained_objects(model: keras.Model) -> set[int]:
    optimizers = [each for each in vars(model).values() if isinstance(each, keras.Optimizer)]
    variables = [*model.variables, *model.metrics_variables]
    for optimizer in optimizers:
        variables += optimizer.variables
    # A layer with no variables, such as Rescaling, is the same at every step.
    layers = [layer for layer in layers_of(model) if layer.variables or not layer.built]
    inner = [backend_variable(each) for each in variables if isinstance(each, keras.Variable)]
    return set(map(id, [model, *layers, *optimizers, *model.metrics, *variables, *inner]))


def _has_threads_of_its_own() -> bool:
    """Return whether another thread runs the script's code, which might read the model."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return any(map(runs_users_code, others))


def _hides_what_it_uses(value: Any) -> bool:
    if is_users_function(value):
        return not _REFLECTION.isdisjoint(names_in(value.__code__))
    return issubclass(type(value), tf.types.experimental.ConcreteFunction)


def _referents(value: Any) -> Sequence[Any]:
    """Return what a value leads to. A library's modules, classes and globals hold nothing of the script's."""
    kind = type(value)
    if issubclass(kind, types.ModuleType) and is_users_module(value):
        return list(vars(value).values())
    if issubclass(kind, type) and is_users_class(value):
        return [*vars(value).values(), *value.__bases__]
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *_globals_of(value)]
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return value.ravel().tolist()
    if issubclass(kind, weakref.ref):
        return [value()]
    if issubclass(kind, _NOT_ENTERED):
        return []
    return gc.get_referents(value)


def _globals_of(function: types.FunctionType) -> Iterator[Any]:
    if not is_users_function(function):
        return
    for name in names_in(function.__code__):
        yield function.__globals__.get(name)
        yield sys.modules.get(name)  # which the function may import itself
