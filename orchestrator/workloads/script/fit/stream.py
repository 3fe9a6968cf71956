"""A source's batches, epoch by epoch as `fit` divides them, and the way back to a position after a resume."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.keras_fit import EpochReader
from orchestrator.data.batches import Block
from orchestrator.engine.digests import digest_of
from orchestrator.engine.steps.keras_step import named_by_place
from orchestrator.workloads.script.fit.read_ahead import ReadAhead
from orchestrator.workloads.script.fit.sources import ArraySource, FitSource
from orchestrator.workloads.script.seeds import Seeds

_UNREAD = object()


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
        steps_per_execution: How many batches lie between two calls of a batch hook.
        restarts: Whether each epoch starts a new pass, as validation does, even if the last was cut short.
        is_divided: Whether a block has only the numbers of its rows, which the workers read themselves.

    Attributes:
        has_hooks: Whether blocks end where batch hooks are due. Nothing is read while those run.
        read_ahead: How far the source may be read before the model has trained on it.
    """

    def __init__(
        self,
        source: FitSource,
        steps: int | None,
        seeds: Seeds,
        steps_per_execution: int = 1,
        restarts: bool = False,
        is_divided: bool = False,
    ) -> None:
        self.source = source
        self.steps_per_execution = steps_per_execution
        self.has_hooks = False
        self.read_ahead = ReadAhead.FAR
        self._stack = source.stack
        if is_divided and isinstance(source, ArraySource):
            self._stack = source.row_numbers
        self._seeds = seeds
        self._restarts = restarts
        self._reader = EpochReader(source.adapter, steps, steps_per_execution, self._open_pass)
        self._has_whole_passes = steps in (None, source.adapter.num_batches)
        self._lock = threading.RLock()
        self._thread = ThreadPoolExecutor(1, "orchestrator-input")
        self._items: Iterator[Any] = iter(())
        self._next: Any = None  # an item, None at the epoch's end, a Future, an exception, or _UNREAD
        self._position = Position()
        self._ended: list[Position] = []  # where each epoch before the present one ended
        self._has_begun = False
        self._skimmed_length: int | None = None
        self._source_state: dict[str, Any] | None = None  # at the start of the present epoch
        self._first_source_state: dict[str, Any] | None = None
        self._random_states: dict[str, Any] = {}  # by epoch, where other code has drawn since the last
        self._random_digest: int | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._reader.steps_per_epoch

    @property
    def has_run_out(self) -> bool:
        """Whether the epoch ended because a batch was asked for in vain."""
        return self._next is None and self._reader.has_run_out

    @property
    def most_steps(self) -> int | None:
        """The most batches that a block may have, or None for any number."""
        if self.read_ahead is not ReadAhead.FAR:
            return 1
        if self.has_hooks:
            return self.steps_per_execution
        return None

    @property
    def next_item(self) -> Any:
        """The next item, or None at the end of the epoch. This raises what reading it raised."""
        item = self._await_next()
        if isinstance(item, Exception):
            raise item
        return item

    def is_over_at(self, block: Block) -> bool:
        """Return whether `block` is the last of its epoch. After this, a block's reading ahead is done."""
        return block.is_barrier and self._await_next() is None

    def execution_end(self, batches: int) -> int:
        """Round up to whole executions, as `fit` does for its hooks even where the last is short."""
        return math.ceil(batches / self.steps_per_execution) * self.steps_per_execution

    def restart(self) -> list[Any] | None:
        """Start anew, as `fit` does before it trains or validates. That calls a PyDataset's `on_epoch_end`.

        Under a strategy, `fit` first reads a batch to build the model with, and so moves the data's shuffles
        on. That batch is returned.
        """
        batch = None
        if self.source.is_distributed:
            if isinstance(self.source, ArraySource):
                items = self.source.items_at(0, 1)
            else:
                items = list(itertools.islice(self._reader.epoch(), 1))
            if items:
                batch = [array[0] for array in self.source.stack(items)]
        self._reader.restart()
        return batch

    def begin_epoch(self) -> None:
        if self._has_begun:
            self._ended.append(self._position)
        self._has_begun = True
        self._position = Position()
        if self._skimmed_length is None:
            self._note_start()
        self.source.find_structure()  # after the start is noted, since it may draw random numbers
        if self._restarts:
            self.restart()
        self._items = self._reader.epoch()
        self._next = self._read()

    def peek(self) -> list[Any]:
        """Return the arrays of the next batch."""
        return [array[0] for array in self.source.stack([self.next_item])]

    def take(self, step: int, most: int) -> EpochBlock:
        with self._lock:
            taken = self._position.batches
            if self.most_steps:
                most = min(most, self.most_steps - taken % self.most_steps)
            elif not self.source.is_cheap:
                most = min(most, taken + 1)  # so that training starts before much is read
            items = [self._take_item()]
            shape = self.source.shape_of(items[0])
            while len(items) < most and self._has_next() and self.source.shape_of(self._next) == shape:
                items.append(self._take_item())
            arrays = named_by_place(self._stack(items))
            is_barrier = bool(self.most_steps) or not self._has_next()
            return EpochBlock(step, len(items), arrays, is_barrier, self._position)

    def state(self, position: Position | None = None) -> dict[str, Any]:
        """Return the state for a resume at `position`, which may lie before what has been read ahead."""
        position = position or self._position
        positions = []
        if self._has_begun:
            positions = [*self._ended, position]
        return {
            "lengths": [each.batches for each in positions],
            "digest": position.digest,
            "earlier_digests": [each.digest for each in self._ended],
            "source": self._source_state,
            "first_source": self._first_source_state,
            "random": self._random_states,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Read up to the position of `state`, and return whether the batches were the same as before.

        Where the source's state is stored, the epochs between the first and the last are only skimmed.
        """
        lengths = state["lengths"]
        digests = [*state["earlier_digests"], state["digest"]]
        is_same = True
        for epoch, (length, digest) in enumerate(zip(lengths, digests, strict=False)):
            skims = state["source"] is not None and 0 < epoch < len(lengths) - 1
            self._skimmed_length = None
            reading: contextlib.AbstractContextManager = contextlib.nullcontext()
            if skims:
                self._skimmed_length = length
                reading = self.source.skimming()
            with reading:
                if epoch or not self._has_begun:
                    self._restore_start(state, epoch)
                    self.begin_epoch()
                while self._position.batches < length and self.next_item is not None:
                    self._take_item(may_defer=False)
            if skims or digest is None:
                self._position = Position(self._position.batches, digest)
            elif self._position != Position(length, digest):
                is_same = False
        self._random_states = state["random"]
        return is_same

    def close(self) -> None:
        with self._lock:
            self._thread.shutdown()
            is_read_to_its_end = self._has_whole_passes and self._next is None
            self._items = iter(())
            self._next = None
            self._reader.close()
            self.source.close(is_read_to_its_end)

    def _note_start(self) -> None:
        epoch = len(self._ended)
        if self._has_whole_passes:
            self._source_state = self.source.state()
        if epoch == 0:
            self._first_source_state = self._source_state
        if not self.source.draws_from_globals:
            return
        random = self._seeds.state()
        if self._source_state is not None:
            # A resume skims the epochs between the first and this one.
            first = {key: state for key, state in self._random_states.items() if key == "0"}
            self._random_states = first | {str(epoch): random}
        elif digest_of(random) != self._random_digest:
            self._random_states = self._random_states | {str(epoch): random}

    def _restore_start(self, state: dict[str, Any], epoch: int) -> None:
        source_states = {0: state["first_source"], len(state["lengths"]) - 1: state["source"]}
        if (source_state := source_states.get(epoch)) is not None:
            self.source.restore(source_state)
        if str(epoch) in state["random"]:
            self._seeds.restore(state["random"][str(epoch)])

    def _take_item(self, may_defer: bool = True) -> Any:
        item = self.next_item
        digest = self._position.digest
        if not self._skimmed_length:
            digest = self.source.digest(item, digest)
        self._position = Position(self._position.batches + 1, digest)
        ends_block = may_defer and self.most_steps and self._position.batches % self.most_steps == 0
        if not ends_block or self.source.is_cheap:
            self._next = self._read()
        elif self.read_ahead is ReadAhead.NONE:
            self._next = _UNREAD
        else:
            self._next = self._thread.submit(self._read)
        return item

    def _has_next(self) -> bool:
        item = self._await_next()
        return item is not None and not isinstance(item, Exception)

    def _await_next(self) -> Any:
        if self._next is _UNREAD:
            self._next = self._read()
        elif isinstance(self._next, Future):
            self._next = self._next.result()
        return self._next

    def _read(self) -> Any:
        """Return the next item. An error is returned too, since `fit` trains on the batches before it."""
        try:
            item = next(self._items, None)
        except Exception as error:
            return error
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
