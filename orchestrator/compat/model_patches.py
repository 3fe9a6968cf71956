"""Patches of `keras.Model`. They wait for the user's code to import Keras."""

from collections.abc import Callable
from typing import Any

from orchestrator.compat.patches import Patches


def intercept_fit(patches: Patches, fit: Callable) -> None:
    """Send each call of `fit` to `fit(keras_fit, model, ...)`."""
    patches.intercept_on_import("keras", "Model.fit", fit)


def before_each_save(patches: Patches, notice: Callable[[str], None]) -> None:
    """Call `notice` with the path that a model or its weights are about to be saved to."""

    def save(original: Callable, model: Any, filepath: Any, *arguments: Any, **named: Any) -> Any:
        notice(str(filepath))
        return original(model, filepath, *arguments, **named)

    patches.intercept_on_import("keras", "Model.save", save)
    patches.intercept_on_import("keras", "Model.save_weights", save)
