"""Choose how a run adds as it takes its device, and keep that in force."""

import contextlib
from collections.abc import Iterator
from typing import Any

from orchestrator.analysis.graph import has_unordered_sums
from orchestrator.config.schema import Config
from orchestrator.engine.workers.session import Workers, use_workers
from orchestrator.errors import UserError
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices.ordered_sums import has_ordered_sums, overlapping_allowed, sums_in_force
from orchestrator.runtime.devices.runtime import state
from orchestrator.runtime.devices.session import NEW_PROCESS
from orchestrator.terminal import warn

UNORDERED_SUMS = "the step has a graph from elsewhere that adds in no fixed order (AddN)"
_OVERLAPS = "An earlier run has started TensorFlow with several operations at once"


@contextlib.contextmanager
def workers_with_numerics(config: Config, recorded: Numerics | None) -> Iterator[Workers]:
    """Take the device and the team, with the threads and the arithmetic that a resumed run recorded.

    Ordered sums are for a single CPU device, which is where they make a step quicker.
    """
    if state.overlaps and config.trainer.shards:
        raise UserError(f"{_OVERLAPS}, which would change the bits of trainer.shards.\n{NEW_PROCESS}")
    is_single = config.device.workers == config.device.cpu_replicas == 1 and not config.trainer.shards
    is_quicker = config.trainer.fast_paths and is_single
    ordered_sums = recorded.ordered_sums if recorded else is_quicker
    with (
        overlapping_allowed(is_single and ordered_sums),
        use_workers(config, recorded.threads if recorded else None) as (device, team),
    ):
        if device.cards and not recorded:
            ordered_sums = False
        # XLA cannot compile the skipping.
        may_skip = ordered_sums and config.trainer.jit is not True
        if state.overlaps and not ordered_sums:
            warn(f"this run's bits will differ from those in a new process. {_OVERLAPS}.")
            ordered_sums = True
        with (
            overlapping_allowed(state.may_overlap and not device.cards),  # a script starts the runtime later
            sums_in_force(ordered_sums, recorded.skips_rows if recorded else may_skip),
        ):
            yield device, team


def has_sums_that_vary(step: Any) -> bool:
    """Whether timing can change the bits of a traced step, although the run orders its own sums."""
    import tensorflow as tf

    is_serial = tf.config.threading.get_inter_op_parallelism_threads() == 1
    return has_ordered_sums() and not is_serial and has_unordered_sums(step)
