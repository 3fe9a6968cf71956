"""Import TensorFlow and Keras without their start-up messages."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.compat.keras_import import extras_deferred
from orchestrator.errors import UserError
from orchestrator.runtime.devices.runtime import choose_kernels


def import_tensorflow() -> Any:
    """Import TensorFlow and Keras, and return TensorFlow. TF_CPP_MIN_LOG_LEVEL=0 brings the messages back."""
    if "keras" not in sys.modules or "tensorflow" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        choose_kernels()
        with hidden_messages(), extras_deferred():
            import keras
            import tensorflow
        logging.getLogger("absl").setLevel(logging.ERROR)
    import keras
    import tensorflow

    if keras.backend.backend() != "tensorflow":
        raise UserError(
            f"Keras is already loaded with its {keras.backend.backend()} back end, and training needs "
            "TensorFlow's.\nSet KERAS_BACKEND=tensorflow before importing Keras."
        )
    return tensorflow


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
