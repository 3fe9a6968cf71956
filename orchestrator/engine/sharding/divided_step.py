"""A step that a team of workers takes together, with each batch cut into shards."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.data.batches import Block, Draw
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.collectives import ordered_sum, quickest_sum
from orchestrator.engine.sharding.readers import ShardReader, shard_of
from orchestrator.engine.sharding.sharded_step import trace_sharded_step
from orchestrator.engine.sharding.team import Shares, Team
from orchestrator.engine.steps.base import StepParts, SummedStep, require_signature


class DividedStep(SummedStep):
    """Takes blocks whose one array has the numbers of their rows. Its signature is a shard's micro-batches.

    Args:
        parts: What `gradients` of the undivided step gives.
        changed_every: The steps after which the chief's callbacks may have assigned variables. They may also
            have done so after a block that is a barrier.
    """

    is_divided = True

    def __init__(
        self,
        parts: StepParts,
        reader: ShardReader,
        team: Team,
        rates: LearningRates,
        most_steps: int,
        changed_every: int | None = None,
    ) -> None:
        super().__init__(rates, most_steps, reader.seed)
        self._parts = parts
        self._reader = reader
        self._team = team
        self._changed_every = changed_every
        self._agreed: tuple[int, Any] | None = None  # the step, and the loop whose variables all then share

    def signature(self, block: Block | None, micro_batches: int) -> int:
        assert block
        return self.division(block.rows, micro_batches)

    def division(self, rows: int, micro_batches: int) -> int:
        """Return the micro-batches of a shard, for a batch of so many rows. None may be empty."""
        if rows // self._reader.shards < micro_batches:
            return 1
        return micro_batches

    def trace(self, signature: int, for_xla: bool) -> Any:
        team = self._team
        add_up = functools.partial(ordered_sum if team.adds_in_order else quickest_sum, workers=team.size)
        own_shards = self._reader.shards // team.size
        with self._parts.fast_paths():
            return trace_sharded_step(
                self._parts, signature, self._rates, own_shards, add_up, self._sum_names
            )

    def load(self, block: Block) -> Shares:
        (rows,) = block.arrays.values()
        shares = self._team.read(self._reader, Draw(block.step, rows, getattr(block, "widths", None)))
        require_signature(shard_of(shares.own, 0), self._parts.signature, block.step)
        return shares

    def call(self, loop: Callable, inputs: Any, block: Block, progress: Progress) -> Any:
        if self._agreed != (block.step, loop):
            self._team.send_variables(loop)
        super().call(loop, inputs, block, progress)
        if not block.count:
            return None
        may_change = block.is_barrier or (self._changed_every and progress.step % self._changed_every == 0)
        self._agreed = None if may_change else (progress.step, loop)
        if self._parts.logs is None:
            return None
        progress.sums = {}
        return self._parts.logs()

    def _launch(self, loop: Callable, inputs: Any, *arguments: np.ndarray) -> Any:
        return self._team.call(loop, inputs, *arguments)[0]
