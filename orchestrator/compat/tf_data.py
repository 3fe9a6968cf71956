"""How a `tf.data.Dataset` was put together, and patches of its methods. This imports no TensorFlow."""

from collections.abc import Callable
from typing import Any

from orchestrator.compat import features
from orchestrator.compat.patches import Patches


def intercept_datasets(patches: Patches, map_dataset: Callable, iterate: Callable) -> None:
    """Send `map` and the start of each iteration to these. Each gets TensorFlow's own method first."""
    patches.intercept_on_import("tensorflow", "data.Dataset.map", map_dataset)
    patches.intercept_on_import("tensorflow", "data.Dataset.__iter__", iterate)


def last_batch_size(dataset: Any) -> int | None:
    """Return the size given to the last `batch` or `padded_batch`, unless `unbatch` follows it."""
    features.DATASET_BATCHES.require()
    while type(dataset).__name__ != "_UnbatchDataset":
        if (size := getattr(dataset, "_batch_size", None)) is not None:
            return int(size)
        if not (inputs := dataset._inputs()):
            break
        dataset = inputs[0]
    return None


def is_of_tensor_slices(dataset: Any) -> bool:
    """Return whether `from_tensor_slices` made this very stage."""
    return type(dataset).__name__ == "_TensorSliceDataset"
