"""Quicker recurrent layers, convolutions and dropout, for a training step on a CPU."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from orchestrator.compat.layer_patches import intercept_recurrence, use_philox_for_dropout
from orchestrator.compat.patches import Patches
from orchestrator.engine.fast_paths import convolution, recurrence


@contextlib.contextmanager
def fast_layers() -> Iterator[None]:
    """Speed up what is traced inside. The layers are unchanged, so an export has Keras's own code."""
    with Patches() as patches:
        if not tf.config.list_logical_devices("GPU"):
            intercept_recurrence(patches, recurrence.inner_loop)
            use_philox_for_dropout(patches)
            convolution.use_quick_gradients(patches)
        yield
