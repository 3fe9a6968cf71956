"""What the engine needs of the workers that share a run. The first, the chief, is this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from orchestrator.data.fields import Batch


class Reader(Protocol):
    """Gives each worker its share of some rows. It is pickled for the other workers."""

    def read(self, request: Any, rank: int, workers: int) -> Batch | None:
        """Return the share, or None if this worker has nothing to do."""


@dataclass(frozen=True)
class Shares:
    """What the workers have read for one request."""

    own: Batch
    ticket: int = 0  # under which the others keep theirs
    ranks: Sequence[int] = ()  # the others that have something


class Team(Protocol):
    size: int
    shards: int  # of each batch
    adds_in_order: bool  # rather than by the quickest all-reduce
    hardware: Sequence[str]  # of the other workers

    def read(self, reader: Reader, request: Any) -> Shares:
        """Have every worker read its share. This may run on the input thread, during a `call`."""

    def send_variables(self, function: Any) -> None:
        """Give the others this process's values of the variables that a concrete function uses."""

    def call(self, function: Any, shares: Shares, *arguments: np.ndarray) -> list[Any]:
        """Run `function(share, *arguments)` on each worker that has a share, and list the results."""

    def forget(self) -> None:
        """Let the others drop the readers, functions and variables that they hold."""


@dataclass
class Alone:
    """A team of one, for `trainer.shards` in a single process."""

    shards: int
    size: int = 1
    adds_in_order: bool = True
    hardware: Sequence[str] = ()

    def read(self, reader: Reader, request: Any) -> Shares:
        return Shares(reader.read(request, 0, 1) or {})

    def send_variables(self, function: Any) -> None:
        pass

    def call(self, function: Any, shares: Shares, *arguments: np.ndarray) -> list[Any]:
        import tensorflow as tf

        return [function(*tf.nest.map_structure(tf.convert_to_tensor, (shares.own, *arguments)))]

    def forget(self) -> None:
        pass
