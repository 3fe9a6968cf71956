"""`data.folds` and `data.split_by`: which rows validate."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from orchestrator.config.data import DataSettings
from orchestrator.data.build.folds import deal_groups, held_out_rows
from orchestrator.data.build.latest import latest
from orchestrator.data.prepare import prepare
from orchestrator.errors import UserError

ROWS = 60
SIZES = np.arange(ROWS) * 37 % 61 + 0.5


def prepared(changes=None, **settings):
    """Days are 1 to 6 January and February, written day first, with five rows each. One is the 13th."""
    days = [f"{day:02}/{month:02}/2024" for day in (1, 2, 3, 4, 5, 13) for month in (1, 2)]
    lines = [f"{SIZES[row]},{days[row % 12]},p{row // 4},{'ab'[row % 5 == 0]}" for row in range(ROWS)]
    for row, line in (changes or {}).items():
        lines[row] = line
    Path("rows.csv").write_text("\n".join(["size,day,person,label", *lines]))
    return prepare(DataSettings(path="rows.csv", target="label", inputs=["size"], **settings))


def validation_sizes(dataset):
    rows, column = dataset.splits["validation"], dataset.preprocessor.columns[0]
    return (rows.take(np.arange(len(rows)))["numbers"][:, 0] * column.scale[0] + column.mean[0]).round(1)


def test_folds_are_stratified_cover_each_row_once_and_scale_by_their_own_training_rows():
    seen = []
    for fold in range(3):
        dataset = prepared(folds=3, fold=fold)
        held = held_out_rows(dataset.folder).to_pydict()
        assert Counter(held["target"]) == {"a": 16, "b": 4}
        assert held["place"] == [f"rows.csv, line {row + 2}" for row in held["row"]]
        assert validation_sizes(dataset) == pytest.approx(SIZES[held["row"]])
        assert dataset.preprocessor.columns[0].mean[0] == pytest.approx(np.delete(SIZES, held["row"]).mean())
        seen += held["row"]
    assert sorted(seen) == list(range(ROWS))


def test_a_further_fold_is_not_reported_as_changed_data(capsys):
    for fold in range(2):
        prepared(folds=2, fold=fold)
    assert "again" not in capsys.readouterr().err


def test_each_of_several_targets_has_a_column_beside_the_held_out_rows():
    prepared()
    settings = {"inputs": ["day"], "target": ["label", "size"], "folds": 2}
    held = held_out_rows(prepare(DataSettings(path="rows.csv", **settings)).folder).to_pydict()
    assert held["target_label"] == ["ab"[row % 5 == 0] for row in held["row"]]
    assert held["target_size"] == [str(size) for size in SIZES[held["row"]]]


def test_lists_of_labels_stand_beside_the_held_out_rows_as_json():
    Path("rows.jsonl").write_text(
        "".join(f'{{"x": {size}, "y": ["é", "b"]}}\n{{"x": 1, "y": []}}\n' for size in SIZES), "utf-8"
    )
    dataset = prepare(DataSettings(path="rows.jsonl", target="y", target_kind="labels", folds=2))
    held = held_out_rows(dataset.folder).to_pydict()
    assert held["target"] == ["[]" if row % 2 else '["é", "b"]' for row in held["row"]]


def test_folds_keep_groups_whole():
    for fold in range(3):
        rows = held_out_rows(prepared(folds=3, fold=fold, group="person").folder)["row"].to_numpy()
        assert list(Counter(rows // 4).values()) == [4] * 5


def test_groups_of_uneven_size_are_balanced_and_a_rare_class_is_spread():
    keys = np.repeat(np.arange(13), [10, 10, 10, 30, *[5] * 6, 1, 1, 1]).astype(np.uint64)
    strata = np.isin(np.arange(len(keys)), [0, 10, 20]).astype(np.uint8)
    dealt = deal_groups(keys, strata, 3)
    assert sorted(dealt[strata == 1]) == [0, 1, 2]
    assert sorted(np.bincount(dealt)) == [26, 27, 40]


def test_rows_that_are_set_aside_have_no_place_in_a_fold():
    bad = {3: "1.5,01/01/2024,p0,", 7: "too,few"}
    for fold in range(2):
        dataset = prepared(bad, folds=2, fold=fold, on_bad_row="skip")
        lines = [int(place.split()[-1]) for place in held_out_rows(dataset.folder)["place"].to_pylist()]
        assert validation_sizes(dataset) == pytest.approx(SIZES[np.array(lines) - 2])


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({9: "1.5,01/01/2024,p2,rare"}, {"folds": 3}, r"line 11: the class 'rare' of label has 1 row"),
        ({}, {"folds": 3, "group": "label"}, "data.group=label has 2 values"),
        ({}, {"folds": 3, "validation_path": "rows.csv"}, "has its own"),
        ({}, {"folds": 3, "fold": 3}, "under data.folds"),
        ({}, {"folds": 3, "split_by": "day"}, "without data.folds"),
        ({}, {"split_by": "day", "validation_fraction": 0}, "above 0 with data.split_by"),
        ({}, {"split_by": "label"}, "neither dates nor numbers"),
        ({}, {"split_by": "dai"}, "day"),
        ({4: "1.5,,p1,a"}, {"split_by": "day"}, "line 6: day is no date"),
    ],
)
def test_a_split_that_cannot_be_made_names_its_cause(changes, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(changes, **settings)


def test_split_by_validates_on_the_latest_days_whole():
    dataset = prepared(split_by="day", validation_fraction=0.19)
    assert validation_sizes(dataset) == pytest.approx(SIZES[np.isin(np.arange(ROWS) % 12, [9, 11])])


@pytest.mark.parametrize(
    ("fraction", "held"), [(0.01, [3]), (0.4, [3]), (0.6, [2, 2, 2, 3]), (0.99, [2, 2, 2, 3])]
)
def test_equal_values_are_never_parted_and_both_sides_keep_rows(fraction, held):
    values = np.array([2, 1, 2, 3, 2.0])
    assert sorted(values[latest(values, fraction)]) == held
