"""Which rows each worker reads: its shards of a training batch, and its turns of the evaluation batches."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from orchestrator.data.batches import Batches, BatchTransform, Block, Draw, Widths, read_block
from orchestrator.data.fields import Batch, Rows
from orchestrator.errors import UserError

# Among a share's arrays. For each shard: its number, its first row, its rows, and those of the whole batch.
PLACES = "places"


@dataclass(frozen=True)
class DrawnBlock(Block):
    """A block whose rows have not been read. Its one array has their numbers."""

    widths: Widths | None = None
    token_count: int = 0

    def tokens(self, fields: Iterable[str]) -> int:
        return self.token_count


@dataclass(frozen=True)
class DrawnBatches:
    """The batch source of a divided run."""

    batches: Batches

    def take(self, step: int, most: int) -> DrawnBlock:
        rows = self.batches.rows
        ragged = self.batches.ragged
        if self.batches.transform and ragged:
            most = 1  # the transform may give each step's text another length
        draw = self.batches.draw(step, most)
        tokens = sum(int(rows.lengths(name, draw.rows.ravel()).sum()) for name in ragged)
        return DrawnBlock(step, len(draw.rows), {"rows": draw.rows}, widths=draw.widths, token_count=tokens)


@dataclass(frozen=True, eq=False)
class ShardReader:
    """Cuts each batch into `shards` parts by position. A worker gets a run of neighbouring ones."""

    rows: Rows
    shards: int
    transform: BatchTransform | None = None
    seed: int = 0

    def read(self, request: Draw, rank: int, workers: int) -> Batch:
        """Return this worker's share, in which the arrays of its shard `j` are named `j/NAME`."""
        count, size = request.rows.shape
        arrays: Batch = {}
        places = []
        each = self.shards // workers
        for local, number in enumerate(range(rank * each, (rank + 1) * each)):
            start = size * number // self.shards
            end = size * (number + 1) // self.shards
            # A short batch leaves some shards empty. They get a row all the same, which counts for nothing.
            draw = Draw(request.step, request.rows[:, start : max(end, start + 1)], request.widths)
            block = read_block(self.rows, draw, self.transform, self.seed, number)
            if block.count < count:
                raise UserError(
                    f"At step {request.step + block.count}, data.batch_transform gave another shape.\n"
                    "With device.workers or trainer.shards, it must keep the number of rows the same."
                )
            arrays |= {f"{local}/{name}": values for name, values in block.arrays.items()}
            places.append((number, start, end - start, size))
        return arrays | {PLACES: np.tile(np.array(places, np.int32), (count, 1, 1))}


@dataclass(frozen=True, eq=False)
class TurnReader:
    """Deals out whole batches in turn, so that each is the batch that one worker would have had."""

    rows: Rows

    def read(self, request: tuple[int, int], rank: int, workers: int) -> Batch | None:
        """`request` is the number of the first worker's batch, and the rows of a batch."""
        first, size = request
        rows = np.arange((first + rank) * size, min((first + rank + 1) * size, len(self.rows)))
        if not len(rows):
            return None
        batch = {f"0/{name}": values for name, values in self.rows.take(rows).items()}
        return batch | {PLACES: np.array(first + rank, np.int32)}


def shard_of(share: dict, local: int) -> dict:
    """Return one shard's entries of a share, under their own names."""
    prefix = f"{local}/"
    return {name.removeprefix(prefix): value for name, value in share.items() if name.startswith(prefix)}
