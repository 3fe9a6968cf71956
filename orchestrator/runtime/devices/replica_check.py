"""Add up known numbers across the replicas before they train, since a broken link reports no error."""

from typing import Any

import numpy as np

from orchestrator.errors import RunFailed

# Small whole numbers, whose sum is exact in any order.
_NUMBERS = np.arange(1, 6, dtype=np.float32)


def check_replica_sums(tf: Any, strategy: Any) -> None:
    """Try each exchange that a step makes under this `MirroredStrategy`.

    Those are the copy of a new variable to each replica, the all-reduce of dense and of sparse gradients,
    and the sum of the replicas' metrics.

    Raises:
        RunFailed: One of them has given a wrong result.
    """
    with strategy.scope():
        numbers = tf.Variable(_NUMBERS, trainable=False)

    def on_replica() -> tuple[Any, list[Any]]:
        context = tf.distribute.get_replica_context()
        own = numbers * tf.cast(context.replica_id_in_sync_group + 1, tf.float32)
        rows = tf.IndexedSlices(own, tf.range(len(_NUMBERS)), tf.constant(_NUMBERS.shape))
        dense_sum, sparse_sum = context.all_reduce("SUM", [own, rows])
        return own, [dense_sum, tf.convert_to_tensor(sparse_sum)]

    @tf.function(autograph=False)
    def add_up() -> list[Any]:
        own, sums = strategy.run(on_replica)
        on_each_replica = strategy.experimental_local_results(sums)
        return [*tf.nest.flatten(on_each_replica), strategy.reduce("SUM", own, axis=None)]

    expected = _NUMBERS * sum(range(1, strategy.num_replicas_in_sync + 1))
    for found in add_up():
        if not np.array_equal(found, expected):
            raise RunFailed(
                f"The replicas add numbers wrongly: they got {found.numpy().tolist()} for "
                f"{expected.tolist()}. Their gradients would be wrong too.\n"
                "Check NCCL and the links between the cards, or pass device=gpu to train on one."
            )
