"""Kinds of columns: how they are told, and what they become."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.columns.date_text import read_dates
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.fields import Field
from orchestrator.data.read.formats import data_file
from tests.data.preparing import csv_text, everything, labels, prepared, raw_values, refusal, write

ALL = {"target": "y", "validation_fraction": 0}


def table(delimiter=",", **columns):
    length = len(next(iter(columns.values())))
    columns.setdefault("y", ["ab"[index % 2] for index in range(length)])
    return write("a.csv", csv_text([columns, *zip(*columns.values(), strict=True)], delimiter=delimiter))


def test_kinds_are_inferred_and_useless_columns_are_left_out_with_a_reason(capsys):
    rows = range(60)
    dataset = prepared(
        table(
            price=[index / 4 for index in rows],
            zip=[f"0{index % 3}100" for index in rows],
            day=[f"2024-03-{1 + index % 28:02}" for index in rows],
            review=[f"it was {index} times as good" for index in rows],
            embedding=[f"[{index}.5, 1]" for index in rows],
            history=[str(list(range(1, 2 + index % 3))) for index in rows],
            customer_id=list(rows),
            code=[f"N{index}A" for index in rows],
            region=["north"] * 60,
            blank=[""] * 60,
            comment=["The nest was never seen." if index < 5 else "NA" for index in rows],
        ),
        **ALL,
    )
    kinds = {"price": "number", "zip": "category", "day": "date", "review": "text", "embedding": "vector"}
    assert dataset.preprocessor.kinds == {**kinds, "history": "tokens"}
    assert list(dataset.report.ignored) == ["customer_id", "code", "region", "blank", "comment"]
    assert "ignored: it looks like an identifier" in capsys.readouterr().err
    batch = everything(dataset.splits["train"])
    for key, field in dataset.preprocessor.fields.items():
        assert batch[key].dtype == field.dtype and (field.ragged or batch[key].shape[1:] == field.shape)
    assert batch["tokens_0"][:3].tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3]]


def test_kinds_do_not_depend_on_how_the_file_is_cut(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 300)
    path = table(town=[f"town{index % 50}" for index in range(500)])
    assert prepared(path, **ALL).preprocessor.kinds == {"town": "category"}


def test_inputs_and_kinds_override_what_is_inferred():
    path = table(user_id=list(range(30)), floor=[1, 2, 3] * 10, noise=[0.5, 1.5] * 15)
    assert prepared(path, inputs=["USER ID"], **ALL).preprocessor.kinds == {"user_id": "category"}
    dataset = prepared(path, kinds=["floor:category", "noise:ignore"], **ALL)
    assert dataset.preprocessor.fields["categories"] == Field("categories", (1,), "int32", (4,))
    assert dataset.preprocessor.inputs == ["floor"]


def test_statistics_and_categories_come_from_the_training_rows_alone():
    write("dev.csv", "x,c,y\n1000,new,a\n")
    path = table(x=[1, 3, "NA", "?"], c=["u", "v", "u", ""])
    dataset = prepared(path, validation_path="dev.csv", target="y")
    train, validation = (everything(dataset.splits[split]) for split in ("train", "validation"))
    assert train["numbers"].tolist() == [[-1, 0], [1, 0], [0, 1], [0, 1]]
    assert train["categories"].ravel().tolist() == [1, 2, 1, 0]
    assert (validation["numbers"].tolist(), validation["categories"].tolist()) == ([[998, 0]], [[0]])


def test_large_numbers_with_a_small_spread_are_standardised_across_pieces(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 500)
    dataset = prepared(table(x=[1e12 + index for index in range(200)]), **ALL)
    numbers = everything(dataset.splits["train"])["numbers"]
    assert (numbers.mean(), numbers.std()) == pytest.approx((0, 1), abs=1e-4)


def test_a_column_may_change_type_late_in_the_file(monkeypatch, capsys):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 200)
    path = table(x=[*range(199), 0.5], grade=[1, 2] * 99 + ["A", "B"], size=[*range(0, 398, 2), "large"])
    dataset = prepared(path, **ALL)
    assert dataset.preprocessor.kinds == {"x": "number", "grade": "category", "size": "number"}
    assert raw_values(dataset)[-2:] == pytest.approx([198, 0.5], abs=1e-3)
    said = capsys.readouterr().err
    assert "a.csv, line 200: grade is 'A'" in said and "a.csv, line 201: 'large'" in said


@pytest.mark.parametrize(
    ("spelling", "value"),
    [
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1 234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("0,125", 0.125),
        ("12,34,567", 1234567),
        ("$1,200.00", 1200),
        ("−3", -3),
        ("(4.5)", -4.5),
        ("12%", 12),
        ("１２", 12),
        ("1e-3", 0.001),
        ("3000원", 3000),
        ("1 2", np.nan),
        ("inf", np.nan),
        ("1,2,3", np.nan),
    ],
)
def test_numbers_are_read_as_people_spell_them(spelling, value):
    np.testing.assert_equal(read_numbers(pa.array([spelling])).values("point"), [value])


def test_an_ambiguous_decimal_mark_is_settled_by_other_cells_or_by_the_user():
    path = table(";", x=["1.234", "2.000"], z=["0,5", "1"])
    assert raw_values(prepared(path, **ALL)) == pytest.approx([1234, 2000])
    assert raw_values(prepared(table(",", x=["1,234", "2,000"]), **ALL)) == pytest.approx([1234, 2000])
    path = table(";", x=["1,234", "2,000"])
    assert "a.csv, line 2: x is '1,234'" in refusal(path, **ALL)
    assert raw_values(prepared(path, decimal="comma", **ALL)) == pytest.approx([1.234, 2])


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-03-14T15:04:00Z",
        "2024/3/14 15:04",
        "14.03.2024 15:04",
        "3/14/24 3:04 PM",
        "14/03/2024 15:04:00",
        "Thu, 14 Mar 2024 16:04:00 +0100",
        "March 14, 2024 15:04",
        "2024년 3월 14일 오후 3:04",
    ],
)
def test_dates_are_read_as_people_spell_them(spelling):
    [seconds] = read_dates(pa.array([spelling])).values(day_first=True)
    assert datetime.fromtimestamp(seconds, UTC) == datetime(2024, 3, 14, 15, 4, tzinfo=UTC)


def test_an_ambiguous_order_of_day_and_month_is_left_to_the_user():
    path = table(x=["01/02/2024", "02/01/2024"])
    assert "data.day_first" in refusal(path, **ALL)
    for day_first, order in ((True, [1, -1]), (False, [-1, 1])):
        numbers = everything(prepared(path, day_first=day_first, **ALL).splits["train"])["numbers"]
        assert numbers[:, 0].tolist() == order


def test_labels_stay_as_written_but_for_spaces_and_letter_case(capsys):
    path = table(x=range(9), y=["001", "1", "None", "null", " Cat ", "Cat", "CAT", "a", "A"])
    assert labels(prepared(path, **ALL)) == ["001", "1", "None", "null", "Cat", "Cat", "Cat", "a", "A"]
    assert "Cat = CAT" in capsys.readouterr().err
    assert "CAT" in prepared(path, fold_case=False, **ALL).preprocessor.classes


def test_numeric_classes_are_in_numeric_order():
    assert prepared(table(x=range(3), y=[10, 9, -1]), **ALL).preprocessor.classes == ["-1", "9", "10"]


def test_a_quantity_is_not_taken_for_classes_nor_a_word_for_a_quantity():
    assert "+experiment=regression" in refusal(table(x=range(80), y=np.arange(80) / 7), **ALL)
    message = refusal(table(x=range(3), y=[1, 2, "many"]), target_kind="number", **ALL)
    assert "line 4: the target y is 'many', which is no number" in message


def test_a_numeric_target_is_standardised_and_can_be_restored():
    dataset = prepared(table(x=range(2), y=[10, 30]), target_kind="number", **ALL)
    assert everything(dataset.splits["train"])["target"].tolist() == [-1, 1]
    assert (dataset.preprocessor.target_mean, dataset.preprocessor.target_scale) == (20, 10)


def test_a_vector_of_another_length_is_a_bad_row():
    pq.write_table(pa.table({"x": [[0.5, 1], [1, 2], [3.5], None], "y": list("abab")}), "a.parquet")
    assert "row 3: x is not a list of 2 numbers" in refusal("a.parquet", **ALL)
    dataset = prepared("a.parquet", on_bad_row="skip", **ALL)
    assert everything(dataset.splits["train"])["numbers"].tolist() == [[-1, -1, 0], [1, 1, 0], [0, 0, 1]]
