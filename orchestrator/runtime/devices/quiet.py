"""Import TensorFlow and Keras without their start-up messages."""

import sys
from typing import Any

from orchestrator.errors import UserError
from orchestrator.runtime.devices.loading import quiet_loading


def import_tensorflow() -> Any:
    """Import TensorFlow and Keras, and return TensorFlow."""
    if "keras" not in sys.modules or "tensorflow" not in sys.modules:
        with quiet_loading():
            import keras
            import tensorflow
    import keras
    import tensorflow

    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise UserError(
            f"Keras is already loaded with its {backend} back end, and training needs "
            "TensorFlow's.\nSet KERAS_BACKEND=tensorflow before importing Keras."
        )
    return tensorflow
