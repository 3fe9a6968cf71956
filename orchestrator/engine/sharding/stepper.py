"""Train and evaluate on a team of workers, with each batch cut into shards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import tensorflow as tf

from orchestrator.data.batches import Block, Draw
from orchestrator.data.fields import Rows
from orchestrator.engine.compiled_loop import compiled_loop
from orchestrator.engine.evaluation import Scorer
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.collectives import ordered_sum, quickest_sum
from orchestrator.engine.sharding.forward_state import ForwardState
from orchestrator.engine.sharding.readers import PLACES, ShardReader, TurnReader, shard_of
from orchestrator.engine.sharding.sharded_step import ShardedStep, StepParts, trace_sharded_step
from orchestrator.engine.sharding.team import Shares, Team
from orchestrator.engine.stepper import DeviceBlock, LoopStepper, require_signature
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Tensors


@dataclass(frozen=True)
class SharedBlock(DeviceBlock):
    shares: Shares


class ShardedStepper(LoopStepper):
    """Takes blocks whose one array has the numbers of their rows. It goes without XLA.

    Args:
        fast_paths: Gives the context that steps are traced in.
        changed_every: The steps after which the chief's callbacks may have assigned variables. They may also
            have done so after a block that is a barrier.
    """

    def __init__(
        self,
        parts: StepParts,
        reader: ShardReader,
        team: Team,
        rates: LearningRates,
        capacity: int,
        fast_paths: Callable[[], contextlib.AbstractContextManager],
        changed_every: int | None = None,
    ) -> None:
        super().__init__(rates, capacity, reader.seed)
        self._parts, self._reader, self._team, self._fast_paths = parts, reader, team, fast_paths
        self._add_up = functools.partial(
            ordered_sum if team.adds_in_order else quickest_sum, workers=team.size
        )
        self._changed_every = changed_every
        self._traced: dict[int, tuple[ShardedStep, Any]] = {}
        self._agreed: tuple[int, Any] | None = None  # the step, and the loop whose variables all then share

    def traced_loop(self, batch_size: int) -> tuple[ShardedStep, Any]:
        """The step for batches of this size, and the loop around it."""
        micro_batches = self._division(batch_size)
        if micro_batches not in self._traced:
            own_shards = self._reader.shards // self._team.size
            with self._fast_paths():
                sharded = trace_sharded_step(
                    self._parts, micro_batches, self._rates.variables, own_shards, self._add_up
                )
            self._sum_names[:] = sharded.sum_names
            self._traced[micro_batches] = sharded, compiled_loop(sharded.step, self.capacity, False)
        return self._traced[micro_batches]

    def load(self, block: Block) -> SharedBlock:
        (rows,) = block.arrays.values()
        shares = self._team.read(self._reader, Draw(block.step, rows, getattr(block, "widths", None)))
        require_signature(shard_of(shares.own, 0), self._parts.signature, block.step)
        return SharedBlock(block, {}, False, (), shares)

    def run(self, steps: DeviceBlock, progress: Progress) -> None:
        super().run(steps, progress)
        is_open = steps.block.is_barrier or (self._changed_every and not progress.step % self._changed_every)
        self._agreed = None if is_open else (progress.step, self.traced_loop(steps.block.rows)[1])

    def _division(self, rows: int) -> int:
        """The micro-batches of a shard. None may be empty."""
        micro_batches = self.plan.micro_batches
        return micro_batches if rows // self._reader.shards >= micro_batches else 1

    def _loop(self, steps: DeviceBlock) -> Callable:
        assert isinstance(steps, SharedBlock)
        loop = self.traced_loop(steps.block.rows)[1]

        def call(*arguments: np.ndarray) -> Any:
            if self._agreed != (steps.block.step, loop):
                self._team.send_variables(loop)
            return self._team.call(loop, steps.shares, *arguments)[0]

        return call


@dataclass(frozen=True)
class DividedScorer(Scorer):
    """The workers take whole batches in turn, and the chief gathers their results in order."""

    team: Team
    turn: Any  # `measure`, as a function of a share
    readers: dict[int, TurnReader] = field(default_factory=dict)

    @classmethod
    def of(cls, scorer: Scorer, team: Team) -> Self:
        """Raises `UserError` if the measure cannot be divided."""
        measure: Any = scorer.measure
        state = ForwardState(measure)
        (signature, _), _ = measure.structured_input_signature

        def measure_turn(share: Tensors) -> Any:
            seed = tf.stack([0, share[PLACES]])
            return state.isolated(seed, lambda: measure(shard_of(share, 0), seed))[0]

        specs = {f"0/{name}": spec for name, spec in signature.items()}
        turn = traced(measure_turn, specs | {PLACES: tf.TensorSpec([], tf.int32)})
        team.send_variables(turn)
        return cls(measure, scorer.finish, team, turn)

    def results(self, rows: Rows, batch_size: int) -> Iterator[dict[str, Tensors]]:
        reader = self.readers.setdefault(id(rows), TurnReader(rows))
        self.team.send_variables(self.turn)
        for first in range(0, -(-len(rows) // batch_size), self.team.size):
            yield from self.team.call(self.turn, self.team.read(reader, (first, batch_size)))
