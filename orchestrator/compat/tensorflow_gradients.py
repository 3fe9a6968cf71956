"""Replace the gradients of TensorFlow's own operations. Its public override does not reach a tape."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorflow.python.framework import ops


@contextlib.contextmanager
def gradients_replaced(gradients: Mapping[str, Callable]) -> Iterator[None]:
    """Apply to the gradients that are taken inside. A TensorFlow without this private name keeps its own.

    Args:
        gradients: By the operation's type. Each is called with TensorFlow's function, then its arguments.
    """
    registry: Any = getattr(ops, "_gradient_registry", None)
    if registry is None:
        yield
        return

    class Overlay:
        def lookup(self, name: str) -> Callable:
            original: Callable = registry.lookup(name)
            if name in gradients:
                return functools.partial(gradients[name], original)
            return original

        def __getattr__(self, name: str) -> object:
            return getattr(registry, name)

    ops._gradient_registry = Overlay()
    try:
        yield
    finally:
        ops._gradient_registry = registry
