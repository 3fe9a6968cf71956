"""Choose how a run adds as it takes its device, and keep that in force."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.analysis.graph import has_unordered_sums
from orchestrator.config.schema import Config
from orchestrator.engine.workers.startup import Workers, use_workers
from orchestrator.errors import UserError
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices.device import NEW_PROCESS
from orchestrator.runtime.devices.ordered_sums import has_ordered_sums, sums_in_force
from orchestrator.runtime.devices.process_state import state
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
    ordered_sums = config.trainer.fast_paths and is_single
    threads = None
    if recorded:
        ordered_sums = recorded.ordered_sums
        threads = recorded.threads
    may_overlap = is_single and ordered_sums
    at_start = replace(state.arithmetic, may_overlap=may_overlap)
    with state.using(at_start), use_workers(config, threads) as (device, team):
        if recorded:
            skips_rows = recorded.skips_rows
        else:
            ordered_sums = ordered_sums and not device.cards
            skips_rows = ordered_sums and config.trainer.jit is not True  # XLA cannot compile the skipping
        if state.overlaps and not ordered_sums:
            warn(f"this run's bits will differ from those in a new process. {_OVERLAPS}.")
            ordered_sums = True
        # A script starts the runtime later.
        with sums_in_force(ordered_sums, skips_rows, may_overlap and not device.cards):
            yield device, team


def has_sums_that_vary(step: Any) -> bool:
    """Tell whether timing can change the bits of a traced step, although the run orders its own sums."""
    import tensorflow as tf

    is_serial = tf.config.threading.get_inter_op_parallelism_threads() == 1
    return has_ordered_sums() and not is_serial and has_unordered_sums(step)
