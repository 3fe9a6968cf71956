"""The moments at which TensorFlow fixes its devices, in a program that starts it in its own way."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches


def is_deterministic() -> bool:
    """Return whether op determinism is known to be on, whoever turned it on."""
    if not features.DETERMINISM_STATE.is_usable():
        return False
    from tensorflow.python.framework import config

    return config.is_op_determinism_enabled()


def grappler_options() -> dict[str, Any]:
    """Return the options that have been set, without fixing the GPUs as TensorFlow's own getter does."""
    if features.GRAPPLER_OPTIONS.is_usable():
        return _runtime()._optimizer_experimental_options
    return tf.config.optimizer.get_experimental_options()


def before_listing_devices(patches: Patches, call: Callable[[], None]) -> None:
    """Call once, as TensorFlow looks for GPUs, or now if it has. The driver reads its variables only then."""
    if not features.DEVICE_LISTING.is_usable():
        return
    if _runtime()._physical_devices is not None:
        call()
        return
    once = patches.enter_context(Patches())

    def list_devices(original: Callable, *arguments: Any, **named: Any) -> None:
        once.close()
        call()
        original(*arguments, **named)

    once.intercept(_runtime(), "_initialize_physical_devices", list_devices)


def around_start(patches: Patches, surround: Callable[[], contextlib.AbstractContextManager]) -> None:
    """Have the runtime start within `surround()`, which may still configure its devices."""
    if not features.RUNTIME_START.is_usable() or _runtime()._initialized:
        return
    once = patches.enter_context(Patches())
    lock = threading.RLock()

    def start(original: Callable) -> None:
        with lock:
            if not _runtime()._initialized:
                with surround():
                    original()
                    once.close()

    once.intercept(_runtime(), "ensure_initialized", start)


def start_before_sessions(patches: Patches) -> None:
    """Start the runtime before any TensorFlow 1 session, which then shares its allocators and their caps."""
    features.RUNTIME_START.require()

    def create(original: Callable, *arguments: Any, **named: Any) -> None:
        _runtime().ensure_initialized()
        original(*arguments, **named)

    patches.intercept(tf.compat.v1.Session.__base__, "__init__", create)


@contextlib.contextmanager
def logical_devices_forgotten() -> Iterator[None]:
    """Make TensorFlow forget, after the block, the logical devices that were configured within it.

    It would refuse `set_memory_growth` for their GPU, even where that changes nothing.
    """
    features.RUNTIME_START.require()
    with Patches() as patches:
        patches.wrap(_runtime(), "_virtual_device_map", dict)
        yield


def _runtime() -> Any:
    from tensorflow.python.eager import context

    return context.context()
