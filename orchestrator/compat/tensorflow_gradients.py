"""Replace the gradients of TensorFlow's own operations. Its public override does not reach a tape."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from orchestrator.compat import features
from orchestrator.compat.patches import Patches


def intercept_gradients(patches: Patches, gradients: Mapping[str, Callable]) -> None:
    """Call these, by the operation's type, with TensorFlow's gradient function and then its arguments."""
    if not features.GRADIENT_OVERRIDES.is_usable():
        return
    from tensorflow.python.framework import ops

    class Overlay(wrapt.ObjectProxy):
        def lookup(self, name: str) -> Any:
            original = self.__wrapped__.lookup(name)
            if name in gradients:
                return functools.partial(gradients[name], original)
            return original

    patches.wrap(ops, "_gradient_registry", Overlay)
