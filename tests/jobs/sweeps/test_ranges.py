"""Sorting, shuffling and casting a range keep its values."""

import itertools

import pytest

from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.space import read_space


def values(text):
    [axis] = read_space([f"model.width={text}"], None).axes.values()
    return list(axis.values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sort(range(0.8,0,-0.3))", "0.2 0.5 0.8"),
        ("sort(sweep=range(0.1,0.6,0.2),reverse=true)", "0.5 0.3 0.1"),
        ("sort(shuffle(range(6)))", "0 1 2 3 4 5"),
        ("sort(shuffle(4,1,3,2,5))", "1 2 3 4 5"),
        ("range(0,0.9,0.3)", "0.0 0.3 0.6"),
        ("range(-0.3,0.15,0.1)", "-0.3 -0.2 -0.1 0.0 0.1"),
        ("int(range(0.5,6,2.5))", "0 3 5"),
        ("int(sort(range(9.0,0.0,-4.0)))", "1 5 9"),
        ("float(range(1,3))", "1.0 2.0"),
    ],
)
def test_a_range_gives_its_own_values(text, expected):
    assert values(text) == expected.split()


def test_any_range_is_sorted_and_shuffled_as_its_list_would_be():
    for start, stop, step in itertools.product((-3, 0, 7), (-5, 10), (1, 3, 4, -2, -7)):
        plain = list(range(start, stop, step))
        text = f"range({start},{stop},{step})"
        if plain:
            assert values(f"sort({text})") == [str(number) for number in sorted(plain)]
            assert values(f"sort({text},reverse=true)") == [str(number) for number in sorted(plain)[::-1]]
            assert sorted(map(int, values(f"shuffle({text})"))) == sorted(plain)


@pytest.mark.parametrize(
    "text", ["range(0,5,0)", "range(0,inf)", "sort(range(3,0))", "shuffle(range(1e12))", "int(range(0,1,0))"]
)
def test_an_empty_or_endless_range_is_refused(text):
    with pytest.raises(UserError):
        values(text)
