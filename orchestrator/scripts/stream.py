"""A source's batches, epoch by epoch as `fit` divides them, and the way back to a position after a resume."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.keras_fit import EpochReader
from orchestrator.data.batches import Block
from orchestrator.scripts.digests import digest_of
from orchestrator.scripts.seeds import Seeds
from orchestrator.scripts.sources import ArraySource, FitSource


@dataclass(frozen=True)
class Position:
    """In the present epoch: how many batches have been taken, and their digest."""

    batches: int = 0
    digest: int = 0


@dataclass(frozen=True)
class EpochBlock(Block):
    """Its arrays are named by their place in the flattened batch."""

    position: Position = Position()  # after it

    @property
    def rows(self) -> int:
        """An estimate where the first array is part of a ragged tensor."""
        return min((values.shape[1] for values in self.arrays.values() if values.ndim > 1), default=1)


class Stream:
    """The engine's batch source for a call of `fit`. It reads one item ahead, to know where an epoch ends.

    Args:
        steps: `steps_per_epoch` or `validation_steps`.
        restarts: Whether each epoch starts a new pass, as validation does, even if the last was cut short.
        is_divided: Whether a block has only the numbers of its rows, which the workers read themselves.
    """

    def __init__(
        self,
        source: FitSource,
        steps: int | None,
        seeds: Seeds,
        restarts: bool = False,
        is_divided: bool = False,
    ) -> None:
        self._stack = source.row_numbers if is_divided and isinstance(source, ArraySource) else source.stack
        self.source, self._seeds, self._restarts = source, seeds, restarts
        self._reader = EpochReader(source.adapter, steps, self._open_pass)
        self._has_whole_passes = steps in (None, source.adapter.num_batches)
        self._lock, self._thread = threading.RLock(), ThreadPoolExecutor(1, "orchestrator-input")
        self._items: Iterator[Any] = iter(())
        self._next: Any = None
        self._position, self._one_at_a_time = Position(), False
        self._lengths: list[int] = []  # of the epochs before the present one
        self._has_begun = False
        self._skimmed_length: int | None = None
        self._source_state: dict[str, Any] | None = None  # at the start of the present epoch
        self._random_states: dict[str, Any] = {}  # by epoch, where other code has drawn since the last
        self._random_digest: int | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._reader.steps_per_epoch

    @property
    def next_item(self) -> Any:
        """None at the end of the epoch."""
        if isinstance(self._next, Future):
            self._next = self._next.result()
        return self._next

    def is_over_at(self, block: Block) -> bool:
        """Whether `block` is the last of its epoch. After this, a block's reading ahead is done."""
        return block.is_barrier and self.next_item is None

    def restart(self) -> None:
        """`fit` does this once before it trains, which calls a PyDataset's `on_epoch_end`."""
        self._reader.restart()

    def begin_epoch(self, one_at_a_time: bool = False) -> None:
        """With `one_at_a_time`, a block has one batch, and nothing is read while callbacks run."""
        if self._has_begun:
            self._lengths.append(self._position.batches)
        self._has_begun, self._position, self._one_at_a_time = True, Position(), one_at_a_time
        if self._skimmed_length is None:
            self._note_start()
        if self._restarts:
            self._reader.restart()
        self._items = self._reader.epoch()
        self._next = self._read()

    def peek(self) -> list[Any]:
        """The arrays of the next batch."""
        return [array[0] for array in self.source.stack([self.next_item])]

    def take(self, step: int, most: int) -> EpochBlock:
        with self._lock:
            if self._one_at_a_time:
                most = 1
            elif not self.source.is_cheap:
                most = min(most, self._position.batches + 1)  # so that training starts before much is read
            items, shape = [self._take_item()], None
            while len(items) < most and self.next_item is not None:
                shape = shape or self.source.shape_of(items[0])
                if self.source.shape_of(self.next_item) != shape:
                    break
                items.append(self._take_item())
            arrays = {f"{place:04}": array for place, array in enumerate(self._stack(items))}
            return EpochBlock(
                step, len(items), arrays, self._one_at_a_time or self.next_item is None, self._position
            )

    def state(self, position: Position | None = None) -> dict[str, Any]:
        """For a resume at `position`, which may lie before what has been read ahead."""
        position = position or self._position
        return {
            "lengths": [*self._lengths, position.batches] if self._has_begun else [],
            "digest": position.digest,
            "source": self._source_state,
            "random": self._random_states,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Read up to the position of `state`. Returns whether its epoch gave the same batches as before."""
        lengths, one_at_a_time = state["lengths"], self._one_at_a_time
        for epoch, length in enumerate(lengths):
            is_last = epoch == len(lengths) - 1
            skims = (
                state["source"] is not None
                and not is_last
                and (epoch or not self.source.must_read_first_pass)
            )
            self._skimmed_length = length if skims else None
            with self.source.skimming() if skims else contextlib.nullcontext():
                if epoch or not self._has_begun:
                    if is_last and state["source"] is not None:
                        self.source.restore(state["source"])
                    if str(epoch) in state["random"]:
                        self._seeds.restore(state["random"][str(epoch)])
                    self.begin_epoch()
                self._one_at_a_time = False
                while self._position.batches < length and self.next_item is not None:
                    self._take_item()
        self._one_at_a_time, self._random_states = one_at_a_time, state["random"]
        return not lengths or self._position == Position(lengths[-1], state["digest"])

    def close(self) -> None:
        with self._lock:
            self._thread.shutdown()
            is_read_to_its_end = self._has_whole_passes and self._next is None
            self._items, self._next = iter(()), None
            self._reader.close()
            self.source.close(is_read_to_its_end)

    def _note_start(self) -> None:
        self._source_state = self.source.state() if self._has_whole_passes else None
        if self.source.draws_from_globals:
            random, can_skim = self._seeds.state(), self._source_state is not None
            if can_skim or digest_of(random) != self._random_digest:
                # The earlier ones are kept only for a resume that reads every epoch again.
                self._random_states = ({} if can_skim else self._random_states) | {
                    str(len(self._lengths)): random
                }

    def _take_item(self) -> Any:
        item, position = self.next_item, self._position
        digest = position.digest if self._skimmed_length else self.source.digest(item, position.digest)
        self._position = Position(position.batches + 1, digest)
        overlaps = self._one_at_a_time and not self.source.is_cheap
        self._next = self._thread.submit(self._read) if overlaps else self._read()
        return item

    def _read(self) -> Any:
        item = next(self._items, None)
        if item is None and self.source.draws_from_globals:
            self._random_digest = digest_of(self._seeds.state())
        return item

    def _open_pass(self) -> Iterator[Any]:
        def items(real: Iterator[Any]) -> Iterator[Any]:
            for item in real:
                yield item
                if self._skimmed_length is not None:
                    yield from itertools.repeat(item, self._skimmed_length - 1)
                    return

        return items(self.source.open())
