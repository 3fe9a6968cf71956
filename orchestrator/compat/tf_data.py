"""How a `tf.data.Dataset` was put together. This imports no TensorFlow."""

from typing import Any

from orchestrator.compat import features


def last_batch_size(dataset: Any) -> int | None:
    """The size given to the last `batch` or `padded_batch`, unless the data set was unbatched after it."""
    features.DATASET_BATCHES.require()
    while type(dataset).__name__ != "_UnbatchDataset":
        if (size := getattr(dataset, "_batch_size", None)) is not None:
            return int(size)
        if not (inputs := dataset._inputs()):
            break
        dataset = inputs[0]
    return None


def is_of_tensor_slices(dataset: Any) -> bool:
    """Whether `from_tensor_slices` made this very stage."""
    return type(dataset).__name__ == "_TensorSliceDataset"
