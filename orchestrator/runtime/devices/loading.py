"""The conditions under which TensorFlow loads: with our choice of kernels, and without its messages."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.compat.keras_import import extras_deferred
from orchestrator.runtime.devices.process_state import state


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Prepare for importing Keras and TensorFlow in the block. TF_CPP_MIN_LOG_LEVEL=0 shows the messages."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    state.choose_kernels()
    with hidden_messages(), extras_deferred():
        yield
    logging.getLogger("absl").setLevel(logging.ERROR)


@contextmanager
def hidden_messages() -> Iterator[None]:
    """Hold back what native code writes to standard error, and show it only if the block fails."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as real:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            sys.stderr.flush()
            held.seek(0)
            real.write(held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(real.fileno(), 2)
