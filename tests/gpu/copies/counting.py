"""The copies and waits of one step, from the difference between a shorter and a longer training."""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

from orchestrator.engine.cadence import Cadence

Counts = dict[str, float]
Train = Callable[[int], object]  # trains for this many steps

BATCH_SIZE = 4
# Text is batched in stretches of four steps, so no built-in task has to make do with shorter blocks.
BLOCK_STEPS = 4
MOST_STEPS = 2 * BLOCK_STEPS


def count_fit(train: Train) -> Counts:
    """Return what each further step costs."""
    train(BLOCK_STEPS)  # traces and compiles
    return _per_step(_counts_of(train, BLOCK_STEPS), _counts_of(train, MOST_STEPS))


def count_engine(train: Train) -> dict[str, Counts]:
    """Return what a step costs with its share of a short block's call, and what it costs within a block."""
    with _blocks_of(BLOCK_STEPS):
        train(BLOCK_STEPS)  # traces and compiles
        one_block = _counts_of(train, BLOCK_STEPS)
        two_blocks = _counts_of(train, MOST_STEPS)
    with _blocks_of(MOST_STEPS):
        long_block = _counts_of(train, MOST_STEPS)
    return {"ours": _per_step(one_block, two_blocks), "within_block": _per_step(one_block, long_block)}


@contextlib.contextmanager
def _blocks_of(steps: int) -> Iterator[None]:
    """Fix the length of a block, which otherwise follows the clock."""
    with mock.patch.object(Cadence, "steps_for_call", lambda _, until_due, most: min(steps, until_due, most)):
        yield


def _counts_of(train: Train, steps: int) -> Counts:
    before = _counts_so_far()
    train(steps)
    return {name: count - before[name] for name, count in _counts_so_far().items()}


def _counts_so_far() -> Counts:
    import gpu_standin  # only a process on the stand-in has it

    report = gpu_standin.counts()
    return report["copies"] | {"waits": report["waits"]}


def _per_step(shorter: Counts, longer: Counts) -> Counts:
    return {name: (longer[name] - shorter[name]) / (MOST_STEPS - BLOCK_STEPS) for name in shorter}
