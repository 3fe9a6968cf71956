import numpy as np
import pytest

from orchestrator.data.cache.arrays import ArrayRows, Ragged, offsets_of
from orchestrator.data.negatives import with_negatives
from orchestrator.errors import UserError


def rows_of(pairs):
    """Text number n is n % 5 + 1 copies of the id n."""

    def side(numbers):
        lengths = np.array(numbers) % 5 + 1
        return Ragged(np.repeat(numbers, lengths).astype(np.int32), offsets_of(lengths))

    firsts, seconds = zip(*pairs, strict=True)
    return ArrayRows({"text_0": side(firsts), "text_1": side(seconds)})


def labelled(rows):
    batch = rows.take(np.arange(len(rows)))
    triples = np.column_stack([batch["text_0"][:, 0], batch["text_1"][:, 0], batch["target"]])
    return list(map(tuple, triples.tolist()))


@pytest.mark.parametrize("seed", range(5))
def test_negatives_come_from_their_own_split_and_are_positives_in_none(seed):
    rng = np.random.default_rng(seed)
    pairs = {}
    for split, low in (("train", 4), ("validation", 14)):
        firsts, seconds = rng.integers(4, 14, 30).tolist(), rng.integers(low, low + 20, 30).tolist()
        pairs[split] = list(zip(firsts, seconds, strict=True))
    for split, rows in with_negatives({split: rows_of(given) for split, given in pairs.items()}, 6).items():
        found = labelled(rows)
        assert found[::7] == [(*pair, 1) for pair in pairs[split]]
        negatives = [(first, second) for first, second, target in found if not target]
        assert [first for first, _ in negatives] == [first for first, _ in pairs[split] for _ in range(6)]
        assert set(negatives).isdisjoint(pairs["train"] + pairs["validation"])
        assert {second for _, second in negatives} <= {second for _, second in pairs[split]}


def test_a_row_is_the_same_in_any_batch_and_fits_the_width_that_its_lengths_give():
    rows = with_negatives({"train": rows_of([(n, n + 101) for n in range(4, 44)])}, 3)["train"]
    everything = rows.take(np.arange(len(rows)))
    for index in map(np.array, ([5], [6], [7, 7], [159, 0])):
        widths = {name: int(rows.lengths(name, index).max()) for name in ("text_0", "text_1")}
        for name, values in rows.take(index, widths).items():
            expected = everything[name][index]
            assert np.array_equal(values, expected[:, : widths[name]] if name in widths else expected)
        lengths = np.count_nonzero(everything["text_1"][index], axis=1)
        assert np.array_equal(rows.lengths("text_1", index), lengths)


def test_the_only_possible_negative_is_found_and_none_is_an_error():
    crowded = [(4, second) for second in range(10, 300)]
    found = labelled(with_negatives({"train": rows_of([*crowded, (5, 9)])}, 1)["train"])
    assert {second for first, second, target in found if first == 4 and not target} == {9}
    with pytest.raises(UserError, match="No negative can be drawn in the train split"):
        labelled(with_negatives({"train": rows_of(crowded)}, 1)["train"])
