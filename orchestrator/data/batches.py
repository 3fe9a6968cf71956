"""Training batches as a function of the seed and the step, so that a resumed run needs no replay."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.data.fields import Batch, Field, Rows
from orchestrator.errors import UserError

BatchTransform = Callable[[Batch, np.random.Generator], Batch]
Widths = dict[str, int]

# Text is sorted by length within a pool of batches, and a stretch of batches shares one shape.
_POOL_BATCHES = 512
_STRETCH_BATCHES = 4
_REPEATED_STEPS = 4


@dataclass(frozen=True)
class Block:
    """The batches of `count` steps from `step` on, stacked. They all have one shape."""

    step: int
    count: int
    arrays: Batch
    is_barrier: bool = False  # whether the callbacks must run before anything after it is read

    @property
    def rows(self) -> int:
        """The number of rows in each batch."""
        return int(next(iter(self.arrays.values())).shape[1])

    def tokens(self, fields: Iterable[str]) -> int:
        """Count the tokens in all its batches, without the padding."""
        texts = (self.arrays[name] for name in fields)
        return sum(int(np.count_nonzero(ids)) for ids in texts if ids.dtype.kind != "f")  # not yet encoded


@dataclass(frozen=True)
class Draw:
    """The rows of the batches from `step` on, before they are read."""

    step: int
    rows: np.ndarray  # [steps, rows of a batch]
    widths: Widths | None = None


@dataclass(frozen=True)
class _Pool:
    rows: np.ndarray
    widths: list[Widths]  # for each batch


class Batches:
    """A run's training batches. Each epoch is a new shuffle, and ends in the short batch if there is one."""

    def __init__(
        self,
        rows: Rows,
        fields: Mapping[str, Field],
        size: int,
        seed: int,
        transform: BatchTransform | None = None,
    ) -> None:
        self.size = min(size, len(rows))
        self.steps_per_epoch = -(-len(rows) // self.size)
        self.ragged = [name for name, field in fields.items() if field.ragged]
        self.rows = rows
        self._seed = seed
        self.transform = transform
        self._shuffle = functools.lru_cache(maxsize=1)(self._shuffle_epoch)
        self._pool = functools.lru_cache(maxsize=1)(self._arrange_pool)

    def take(self, step: int, most: int) -> Block:
        """Read up to `most` steps from `step` on, and fewer where the shape changes or the epoch ends."""
        return read_block(self.rows, self.draw(step, most), self.transform, self._seed)

    def require_repeatable_transform(self) -> None:
        """Raise `UserError` if one of the first batches comes out otherwise when it is made again."""
        if self.transform is None:
            return
        for step in range(_REPEATED_STEPS):
            first = self.take(step, 1).arrays
            second = self.take(step, 1).arrays
            for name, values in first.items():
                if not np.array_equal(values, second.get(name, []), equal_nan=values.dtype.kind == "f"):
                    raise UserError(
                        f"Step {step} got another {name} when its batch was made again, so the run could not "
                        "be resumed.\nIn data.batch_transform, draw random numbers only from the generator "
                        "that is its second argument, as in generator.normal(size=3)."
                    )

    def draw(self, step: int, most: int) -> Draw:
        """Choose the rows that `take` reads."""
        epoch, position = divmod(step, self.steps_per_epoch)
        full_batches = len(self.rows) // self.size
        count = max(1, min(most, full_batches - position))
        widths = None
        if self.ragged and position < full_batches:
            pool_index, position = divmod(position, _POOL_BATCHES)
            pool = self._pool(epoch, pool_index)
            order = pool.rows
            widths = pool.widths[position]
            _, alike = next(itertools.groupby(pool.widths[position : position + count]))
            count = len(list(alike))
        else:
            order = self._shuffle(epoch)
        rows = order[position * self.size : (position + count) * self.size]
        return Draw(step, rows.reshape(count, -1), widths)

    def shape_count(self) -> int:
        """Estimate how many shapes the full batches have."""
        if not self.ragged:
            return 1
        return len({tuple(widths.values()) for widths in self._pool(0, 0).widths})

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        order = np.arange(len(self.rows), dtype=np.int32 if len(self.rows) < 2**31 else np.int64)
        # RandomState's sequence is frozen, so a NumPy upgrade does not change a resumed run.
        np.random.RandomState([self._seed, epoch]).shuffle(order)
        return order

    def _arrange_pool(self, epoch: int, index: int) -> _Pool:
        pool_rows = _POOL_BATCHES * self.size
        in_full_batches = self._shuffle(epoch)[: len(self.rows) // self.size * self.size]
        rows = in_full_batches[index * pool_rows : (index + 1) * pool_rows]
        lengths = {name: self.rows.lengths(name, rows) for name in self.ragged}
        # The last field, which is the target if that is text, sorts first: it costs a decoder most.
        by_length = np.lexsort(list(map(bucket, lengths.values())))
        stretch_rows = _STRETCH_BATCHES * self.size
        stretches = [by_length[start : start + stretch_rows] for start in range(0, len(rows), stretch_rows)]
        order = np.random.RandomState([self._seed, epoch, index]).permutation(len(stretches))
        stretches = [stretches[place] for place in order]
        widths: list[Widths] = []
        for stretch in stretches:
            shape = {name: int(bucket(values[stretch].max())) for name, values in lengths.items()}
            widths += [shape] * (len(stretch) // self.size)
        return _Pool(rows[np.concatenate(stretches)], widths)


def bucket(lengths: np.ndarray) -> np.ndarray:
    """Round up to 4, 6, 8, 12, 16, 24, 32, 48, ..."""
    lengths = np.maximum(lengths, 4).astype(np.int64)
    grain = 1 << (np.frexp(lengths - 1)[1] - 2)
    return np.asarray(-(-lengths // grain) * grain)


def in_order(rows: Rows, size: int) -> Iterator[Batch]:
    """Yield every row once, for evaluation."""
    for start in range(0, len(rows), size):
        yield rows.take(np.arange(start, min(start + size, len(rows))))


def read_block(rows: Rows, draw: Draw, transform: BatchTransform | None, seed: int, *shard: int) -> Block:
    """Read the drawn rows. A transform draws from the seed, the step and, for part of a batch, the shard."""
    gathered = rows.take(draw.rows.ravel(), draw.widths)
    arrays = {name: values.reshape(*draw.rows.shape, *values.shape[1:]) for name, values in gathered.items()}
    block = Block(draw.step, len(draw.rows), arrays)
    if transform:
        return _transformed(block, transform, seed, shard)
    return block


def _transformed(block: Block, transform: BatchTransform, seed: int, shard: tuple[int, ...]) -> Block:
    batches: list[Batch] = []
    for offset in range(block.count):
        plain = {name: values[offset] for name, values in block.arrays.items()}
        names = set(plain)
        batch = transform(plain, np.random.default_rng([seed, block.step + offset, *shard]))
        if not isinstance(batch, Mapping) or not names <= batch.keys():
            raise UserError(
                f"data.batch_transform must return a dict of arrays with the keys {', '.join(sorted(names))}."
            )
        batch = {name: np.asarray(values) for name, values in batch.items()}
        if batches and any(values.shape != batches[0][name].shape for name, values in batch.items()):
            break  # the next block starts with this step
        batches.append(batch)
    arrays = {}
    for name in batches[0]:
        values = np.stack([batch[name] for batch in batches])
        if values.dtype == np.float64:  # NumPy's arithmetic widens to this, which no model wants
            values = values.astype(np.float32)
        arrays[name] = values
    return Block(block.step, len(batches), arrays)
