"""The moments at which TensorFlow fixes its devices, in a program that starts it in its own way."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context


def is_deterministic() -> bool:
    """Whether op determinism is on, whoever turned it on."""
    from tensorflow.python.framework.config import is_op_determinism_enabled

    return bool(is_op_determinism_enabled())


def grappler_options() -> dict[str, Any]:
    """Return the options that have been set, without fixing the GPUs as TensorFlow's own getter does."""
    options = getattr(context.context(), "_optimizer_experimental_options", None)
    if options is None:
        return tf.config.optimizer.get_experimental_options()
    return dict(options)


def before_listing_devices(call: Callable[[], None]) -> None:
    """Call once, as TensorFlow looks for GPUs, or now if it has. The driver reads its variables only then."""
    runtime = context.context()
    list_devices = getattr(runtime, "_initialize_physical_devices", None)
    if list_devices is None or getattr(runtime, "_physical_devices", None) is not None:
        call()
        return

    def announce_and_list(*arguments: Any, **named: Any) -> None:
        if vars(runtime).pop("_initialize_physical_devices", None):
            call()
        list_devices(*arguments, **named)

    runtime._initialize_physical_devices = announce_and_list


def around_start(surround: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Have the runtime start within `surround()`, which may still configure its devices."""
    runtime = context.context()
    if runtime._initialized:
        return
    start = runtime.ensure_initialized
    lock = threading.RLock()

    def surrounded_start() -> None:
        with lock:
            if runtime._initialized:
                return
            with surround():
                start()
                vars(runtime).pop("ensure_initialized", None)

    runtime.ensure_initialized = surrounded_start


def start_before_sessions() -> None:
    """Start the runtime before any TensorFlow 1 session, which then shares its allocators and their caps."""
    base = tf.compat.v1.Session.__base__
    create = base.__init__

    def start_and_create(*arguments: Any, **named: Any) -> None:
        context.context().ensure_initialized()
        create(*arguments, **named)

    base.__init__ = start_and_create


@contextlib.contextmanager
def logical_devices_forgotten() -> Iterator[None]:
    """Afterwards TensorFlow forgets the logical devices that were configured within the block.

    It would refuse `set_memory_growth` for their GPU, even where that changes nothing.
    """
    configured = getattr(context.context(), "_virtual_device_map", {})
    before = dict(configured)
    try:
        yield
    finally:
        configured.clear()
        configured.update(before)
