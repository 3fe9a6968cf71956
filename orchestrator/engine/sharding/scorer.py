"""Score a split on a team of workers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import tensorflow as tf

from orchestrator.data.fields import Rows
from orchestrator.engine.evaluation import Scorer
from orchestrator.engine.sharding.forward_state import ForwardState
from orchestrator.engine.sharding.readers import PLACES, TurnReader, shard_of
from orchestrator.engine.sharding.team import Team
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Tensors


@dataclass(frozen=True)
class DividedScorer(Scorer):
    """The workers take whole batches in turn, and the chief gathers their results in order."""

    team: Team
    turn: Any  # `measure`, as a function of a share
    readers: dict[int, TurnReader] = field(default_factory=dict)

    @classmethod
    def of(cls, scorer: Scorer, team: Team) -> Self:
        """Trace a turn and send it to the team. Raises `UserError` if the measure cannot be divided."""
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
