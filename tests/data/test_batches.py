import numpy as np
import pytest

from orchestrator.data.batches import Batches, bucket, in_order
from orchestrator.data.fields import Field
from orchestrator.errors import UserError

PLAIN = {"row": Field("array", (), "int64")}
RAGGED = PLAIN | {"text": Field("tokens", (None,), "int32", (9,))}


class Numbered:
    """Each row knows its number, and has text of a length that follows from it."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def lengths(self, field, rows):
        return rows * 7919 % 40 + 1

    def take(self, rows, widths=None):
        lengths = self.lengths("text", rows)
        width = (widths or {}).get("text", 40)
        assert lengths.max() <= width
        return {"row": rows.astype(np.int64), "text": (np.arange(width) < lengths[:, None]).astype(np.int32)}


def steps(batches, start, end, most):
    found = []
    while start + len(found) < end:
        block = batches.take(start + len(found), min(most, end - start - len(found)))
        found += [
            {name: values[index].tolist() for name, values in block.arrays.items()}
            for index in range(block.count)
        ]
    return found


def jitter(batch, generator):
    return batch | {"noise": generator.random(len(batch["row"]))}


@pytest.mark.parametrize("fields", [PLAIN, RAGGED])
@pytest.mark.parametrize("rows", [3, 96, 101, 2105])
def test_each_epoch_holds_every_row_once_in_a_new_order(fields, rows):
    batches = Batches(Numbered(rows), fields, 4, seed=1)
    count = batches.steps_per_epoch
    first, second = (
        [row for batch in steps(batches, at, at + count, 50) for row in batch["row"]] for at in (0, count)
    )
    assert sorted(first) == sorted(second) == list(range(rows))
    assert first != second or rows == 3


@pytest.mark.parametrize("fields", [PLAIN, RAGGED])
def test_a_batch_depends_only_on_the_seed_and_the_step(fields):
    def make(seed=1):
        return Batches(Numbered(101), fields, 4, seed, jitter)

    one_by_one = steps(make(), 0, 60, 1)
    for start in range(60):
        assert steps(make(), start, 60, 7) == one_by_one[start:]
    assert steps(make(seed=2), 0, 60, 1) != one_by_one


def test_text_comes_in_few_shapes_with_little_padding():
    batches = Batches(Numbered(4000), RAGGED, 8, seed=0)
    texts = [np.array(batch["text"]) for batch in steps(batches, 0, 500, 50)]
    assert len({text.shape for text in texts}) == batches.shape_count() <= 8
    assert sum(text.sum() for text in texts) / sum(text.size for text in texts) > 0.75
    assert bucket(np.array([0, 4, 5, 7, 9, 13, 17, 25, 33])).tolist() == [4, 4, 6, 8, 12, 16, 24, 32, 48]


def test_a_batch_step_that_drops_a_key_is_refused():
    with pytest.raises(UserError, match="row, text"):
        Batches(Numbered(9), PLAIN, 4, 0, lambda batch, generator: {"row": batch["row"]}).take(0, 1)


def test_evaluation_sees_the_last_short_batch():
    assert [batch["row"].tolist() for batch in in_order(Numbered(5), 2)] == [[0, 1], [2, 3], [4]]
