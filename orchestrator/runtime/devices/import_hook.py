"""Keep TensorFlow quiet when it is the user's code that imports it first."""

import contextlib
import importlib
import sys

from orchestrator.compat.first_import import before_first_import
from orchestrator.runtime.devices.loading import quiet_loading

_PACKAGES = ("keras", "tensorflow")


def quiet_imports() -> contextlib.AbstractContextManager[None]:
    """Have code within the block get TensorFlow and Keras as a run loads them, if it imports either."""
    if "tensorflow" in sys.modules:
        return contextlib.nullcontext()
    return before_first_import(_PACKAGES, _load)


def _load() -> None:
    if not sys.modules.keys() & _PACKAGES:
        with quiet_loading():
            for package in _PACKAGES:
                importlib.import_module(package)
