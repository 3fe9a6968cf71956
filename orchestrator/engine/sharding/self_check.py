"""Add up known numbers across the workers before they train, since a broken collective reports no error."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.data.fields import Batch
from orchestrator.engine.sharding.collectives import ordered_sum, quickest_sum
from orchestrator.engine.sharding.team import Team
from orchestrator.errors import RunFailed
from orchestrator.tasks.model_graph import traced

_NUMBERS = "numbers"


@dataclass(frozen=True)
class _KnownNumbers:
    """Gives each worker small whole numbers of its own, whose sum is exact in any order."""

    def read(self, request: Any, rank: int, workers: int) -> Batch:
        # The length is no multiple of the workers, so that padding is tried too.
        return {_NUMBERS: np.arange(1, 2 * workers + 2, dtype=np.float32) * (rank + 1)}


def check_sums(team: Team) -> None:
    """Run the collectives that this team will add its gradients with.

    Raises:
        RunFailed: Some worker has got a wrong sum.
    """
    reader = _KnownNumbers()
    expected = np.sum([reader.read(None, rank, team.size)[_NUMBERS] for rank in range(team.size)], axis=0)
    add_up = ordered_sum if team.adds_in_order else quickest_sum
    signature = {_NUMBERS: tf.TensorSpec(expected.shape, tf.float32)}
    function = traced(lambda share: add_up([share[_NUMBERS]], team.size), signature)
    team.send_variables(function)
    sums = team.call(function, team.read(reader, None))
    team.forget()
    for rank, found in enumerate(sums):
        if not np.array_equal(found, expected):
            raise RunFailed(
                f"The workers add numbers wrongly: worker {rank} got {np.asarray(found)[:3].tolist()} for "
                f"{expected[:3].tolist()}. Their gradients would be wrong too, so nothing was trained.\n"
                "Check the versions of TensorFlow and NCCL on each machine, or pass device.workers=1."
            )
