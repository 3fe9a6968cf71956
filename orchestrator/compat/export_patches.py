"""Changes to Keras and tf2onnx that last while a model is built or exported."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.compat.patches import Patches

_CATCH_ERRORS = "TF2ONNX_CATCH_ERRORS"


@contextlib.contextmanager
def zero_initial_weights() -> Iterator[None]:
    """Give zeros to each weight that Keras would draw from a truncated normal distribution."""
    import keras

    def zeros(_initializer: Any, shape: Sequence[int], dtype: Any = None) -> Any:
        return keras.ops.zeros(shape, dtype)

    with Patches() as patches:
        patches.replace(keras.initializers.TruncatedNormal, "__call__", zeros)
        yield


@contextlib.contextmanager
def calls_replaced(models: Mapping[str, Any], calls: Mapping[str, Callable]) -> Iterator[None]:
    """Replace the `call` of the models themselves, as a task may hold them under other names too."""
    with Patches() as patches:
        for name, call in calls.items():
            # A model that is assigned as it is would become one of the other's layers.
            patches.replace(models[name], "call", functools.partial(call))
        yield


@contextlib.contextmanager
def layers_inlined(layers: Iterable[Any]) -> Iterator[None]:
    """Have a functional model that is built in the block get what these layers call, and not the layers."""
    with Patches() as patches:
        for kind in {type(layer) for layer in layers}:
            patches.replace(kind, "__call__", kind.call)
        yield


@contextlib.contextmanager
def onnx_optimizers_unguarded() -> Iterator[None]:
    """Keep tf2onnx from copying the whole graph before each pass, which it does to survive a failed one."""
    with Patches() as patches:
        # It only looks whether the variable is set.
        if _CATCH_ERRORS not in os.environ:
            os.environ[_CATCH_ERRORS] = "false"
            patches.callback(os.environ.pop, _CATCH_ERRORS)
        yield
