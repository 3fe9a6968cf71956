"""Add up a vector over all shards, through TensorFlow's collectives. All of this is traced."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

# A worker that waits this long for the others takes them for hung.
TIMEOUT_S = 45
_GROUP = 1
_instances = itertools.count(1)


def kept_apart(function: Callable, *specs: Any) -> Any:
    """Trace a function that Grappler does not merge with its caller, so its bits never depend on that."""
    apart = tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    return apart.get_concrete_function(*specs)


def ordered_sum(own: Iterable[tf.Tensor], workers: int) -> tf.Tensor:
    """Return `((first + second) + third) + ...` over every worker's vectors, however they are spread.

    Each worker receives one slice of all the vectors, adds those up, and passes its slice of the sum around.
    With a vector each, that sends as many bytes as a ring all-reduce.
    """
    if workers == 1:
        return _added_in_order(own)
    vectors = list(own)
    length = vectors[0].shape[0]
    width = -(-length // workers)
    padded = [tf.pad(vector, [[0, workers * width - length]]) for vector in vectors]
    by_receiver = tf.stack([tf.reshape(vector, [workers, width]) for vector in padded], axis=1)
    # TensorFlow's NCCL all-to-all exchanges only within a process, and reports no error.
    across_processes = _collective(workers) | {"communication_hint": "ring"}
    by_sender = tf.raw_ops.CollectiveAllToAllV2(input=by_receiver, **across_processes)
    slices = tf.unstack(tf.reshape(by_sender, [workers * len(vectors), width]))
    gathered = tf.raw_ops.CollectiveGatherV2(input=_added_in_order(slices), **_collective(workers))
    return tf.reshape(gathered, [workers * width])[:length]


def quickest_sum(own: Iterable[tf.Tensor], workers: int) -> tf.Tensor:
    """All-reduce one vector from each worker. The order of adding depends on their number."""
    (vector,) = own
    return tf.raw_ops.CollectiveReduceV2(input=vector, merge_op="Add", final_op="Id", **_collective(workers))


def _added_in_order(vectors: Iterable[tf.Tensor]) -> tf.Tensor:
    """Grappler would turn a chain of plain additions into one AddN, whose order is its own."""
    remaining = iter(vectors)
    total = next(remaining)
    add = kept_apart(tf.add, *[tf.TensorSpec(total.shape, total.dtype)] * 2)
    while True:
        # The next vector is computed once this sum is, so only two are in memory at a time.
        with tf.control_dependencies([total]):
            vector = next(remaining, None)
        if vector is None:
            return total
        total = add(total, vector)


def _collective(workers: int) -> dict[str, Any]:
    return {
        "group_size": workers,
        "group_key": _GROUP,
        "instance_key": next(_instances),
        "ordering_token": [],
        "communication_hint": "nccl" if tf.config.list_logical_devices("GPU") else "ring",
        "timeout_seconds": TIMEOUT_S,
    }
