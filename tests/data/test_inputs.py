"""Columns that are not what they seem, and the last checks of what a model would learn."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.preparing import (
    csv_text,
    everything,
    labels,
    numbers_csv,
    prepared,
    raw_values,
    refusal,
    write,
)

ALL = {"target": "y", "validation_fraction": 0}


def table(name, cells, y=None, file="a.csv"):
    """The column, beside one of noise and a target."""
    chance = random.Random(0)
    y = y or [chance.choice("ab") for _ in cells]
    return write(
        file,
        csv_text(
            [
                (name, "noise", "y"),
                *((cell, chance.random(), label) for cell, label in zip(cells, y, strict=True)),
            ]
        ),
    )


@pytest.mark.parametrize(
    "cells",
    [
        range(50),
        range(1050, 1000, -1),
        [row for row in range(70) if row % 4],
        [*range(500)] * 2,
        ["NA", *range(30)],
    ],
)
def test_a_column_that_counts_the_rows_is_no_input_unless_it_is_named(cells):
    path = table("순서", cells)
    assert prepared(path, **ALL).report.ignored == {"순서": "it counts the rows"}
    assert prepared(path, inputs=["순서"], **ALL).preprocessor.kinds == {"순서": "number"}


@pytest.mark.parametrize(
    "cells", [[*range(24)] * 3, sorted([*range(25)] * 2), [row * row for row in range(50)]]
)
def test_hours_and_sorted_quantities_are_inputs(cells):
    assert prepared(table("x", cells), **ALL).preprocessor.kinds["x"] == "number"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("상품번호", "category"),
        ("customer_id", "category"),
        ("ZipCode", "category"),
        ("paid", "number"),
        ("items", "number"),
    ],
)
def test_codes_are_categories(name, kind):
    assert (
        prepared(table(name, [row * 7 % 30 * 11 for row in range(150)]), **ALL).preprocessor.kinds[name]
        == kind
    )


@pytest.mark.parametrize(
    ("cells", "moments"),
    [
        (["19991231", "20000229"], ["1999-12-31", "2000-02-29"]),
        (["20240301T0930", "20240301103005"], ["2024-03-01T09:30", "2024-03-01T10:30:05"]),
        (["2021년 3월", "2021년 11월"], ["2021-03", "2021-11"]),
        (["202103", "202111"], ["2021-03", "2021-11"]),
        (["Mar 2021", "11/2021"], ["2021-03", "2021-11"]),
        (
            ["오후 1:05", "9:30:15 AM", "23시 5분"],
            ["1970-01-01T13:05", "1970-01-01T09:30:15", "1970-01-01T23:05"],
        ),
    ],
)
def test_compact_dates_months_and_times_are_moments(cells, moments):
    seconds = [np.datetime64(moment, "s").astype(int) for moment in moments]
    found = raw_values(prepared(table("when", cells * 4), **ALL))
    assert found[: len(cells)] == pytest.approx(seconds, rel=2e-7)


def test_numbers_that_are_dates_by_chance_stay_numbers():
    cells = [20240101 + row for row in range(28)] + [20500000]
    random.Random(0).shuffle(cells)
    assert prepared(table("price", cells), **ALL).preprocessor.kinds["price"] == "number"


@pytest.mark.parametrize("gap", [" ", ", "])
def test_numbers_in_one_cell_are_a_vector_but_telephone_numbers_are_not(gap):
    dataset = prepared(table("wave", [gap.join(map(str, [row / 2, -row, 1e-3])) for row in range(12)]), **ALL)
    assert dataset.preprocessor.columns[0].length == 3 and raw_values(dataset)[:3] == pytest.approx(
        [0, 0.5, 1], abs=1e-5
    )
    phones = table("tel", [f"010 {1000 + row % 5} 2000" for row in range(12)])
    assert prepared(phones, **ALL).preprocessor.kinds["tel"] == "category"


def test_a_list_of_one_label_is_that_label():
    pq.write_table(pa.table({"x": [1.5, 2.5, 0.5], "y": [["비"], ["눈"], []]}), "a.parquet")
    assert labels(prepared("a.parquet", on_bad_row="skip", **ALL)) == ["비", "눈"]


@pytest.mark.parametrize(
    ("dtype", "values", "stored"),
    [
        ("f4", [0.2, 1], [51, 255]),
        ("f4", [-1000, 3000], [0, 255]),
        ("u2", [273, 4095], [17, 255]),
        ("u2", [256, 65535], [1, 255]),
    ],
)
def test_images_of_more_than_eight_bits_keep_their_range(dtype, values, stored):
    images = np.array(values, dtype).repeat(4).reshape(2, 2, 2)
    for name, image in zip("ab", images, strict=True):
        Image.fromarray(image).save(write(f"scans/{name}/1.tiff", b""))
    np.savez("scans.npz", x=images, y=[0, 1])
    for path in ("scans", "scans.npz"):
        dataset = prepared(path, input_kind="image", validation_fraction=0)
        assert everything(dataset.splits["train"])["image"][:, 0, 0, 0].tolist() == stored


def test_dates_that_python_cannot_hold_are_no_traceback():
    never = pa.array([0, 86_400_000, 2**62], pa.timestamp("ms"))
    lists = pa.ListArray.from_arrays([0, 1, 2, 3], pa.StructArray.from_arrays([never], ["at"]))
    pq.write_table(pa.table({"until": never, "visits": lists, "y": ["a", "b", "a"]}), "a.parquet")
    assert prepared("a.parquet", **ALL).preprocessor.columns[0].marks_missing
    pq.write_table(pa.table({"visits": lists, "y": ["a", "b", None]}), "b.parquet")
    assert "row 3: the target y is missing" in refusal("b.parquet", **ALL)


def test_one_class_is_refused_also_where_only_the_test_split_has_another():
    write("set/train.csv", "x,y\n1,Yes\n2,yes\n"), write("set/test.csv", "x,y\n1,no\n")
    assert "a classifier needs two classes" in refusal("set", **ALL)


def test_a_split_whose_labels_are_spelled_otherwise_is_refused_with_both_spellings():
    numbers_csv("set/train.csv"), write("set/dev.csv", "x,y\n1,짝\n2,홀\n3,odd\n")
    message = refusal("set", target="y")
    assert "2 of the 3 validation rows" in message and "'짝', '홀'" in message and "'even', 'odd'" in message


def test_a_full_stop_after_the_test_labels_is_dropped_also_in_evaluation():
    numbers_csv("set/a.data"), write("set/a.test", "x,y\n1,odd.\n2,even.\n")
    dataset = prepared("set", **ALL)
    assert labels(dataset, "test") == ["odd", "even"] and len(dataset.preprocessor.classes) == 2
    [(_, rows)] = dataset.preprocessor.read("set/a.test", with_target=True)
    assert everything(rows)["target"].tolist() == [1, 0]


LEAKS = {
    "a code": (lambda y: "pqr"[y] + "!", "class", True),
    "a threshold": (lambda y: y + random.random() / 2, "class", True),
    "another unit": (lambda y: y * 2.54, "number", True),
    "a good predictor": (lambda y: y + random.random() * 1.5, "class", False),
    "nearly constant": (lambda y: int(random.random() < 0.05), "class", False),
}


@pytest.mark.parametrize("case", LEAKS)
def test_an_input_that_gives_the_target_away_is_named(case):
    random.seed(0)
    cell, kind, leaks = LEAKS[case]
    y = sorted(row % 3 if kind == "class" else random.random() for row in range(120))
    warnings = prepared(table("hint", list(map(cell, y)), y), target_kind=kind, **ALL).warnings()
    assert [warning.startswith("hint alone gives") for warning in warnings] == [True] * leaks
