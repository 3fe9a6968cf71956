from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.build.split import hold_out
from orchestrator.data.read.formats import data_file
from tests.data.preparing import counts, csv_text, labels, numbers_csv, prepared, raw_values, write

SORTED = ["common"] * 160 + ["rare"] * 30 + ["rarest"] * 9 + ["single"]


def sorted_file():
    return write("a.csv", csv_text([("x", "y"), *enumerate(SORTED)]))


def rows(dataset, split):
    return raw_values(dataset, split).round().astype(int).tolist()


def test_each_class_gives_its_share_to_validation_and_keeps_a_training_row():
    dataset = prepared(sorted_file(), target="y", validation_fraction=0.2)
    assert Counter(labels(dataset, "validation")) == {"common": 32, "rare": 6, "rarest": 2}
    assert sorted(rows(dataset, "train") + rows(dataset, "validation")) == list(range(200))


def test_the_split_depends_on_its_seed_and_not_on_the_format_or_the_pieces(monkeypatch):
    pq.write_table(pa.table({"x": range(200), "y": SORTED}), "a.parquet", row_group_size=7)
    reference = prepared("a.parquet", target="y")
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 100)
    assert rows(prepared(sorted_file(), target="y"), "validation") == rows(reference, "validation")
    reseeded = prepared("a.parquet", target="y", split_seed=1)
    assert rows(reseeded, "validation") != rows(reference, "validation")
    assert reseeded.validation_fingerprint != reference.validation_fingerprint
    assert reseeded.fingerprint == reference.fingerprint


def test_the_split_is_the_same_in_every_release():
    roles = np.zeros(20, np.uint8)
    hold_out(roles, np.arange(20, dtype=np.uint8) % 2, None, 0.2, seed=0)
    assert np.flatnonzero(roles).tolist() == [3, 10, 11, 18]


def test_a_group_stays_on_one_side_and_is_no_input():
    lines = [(index, f"patient {index // 5}", "ab"[index // 100]) for index in range(200)]
    dataset = prepared(write("a.csv", csv_text([("x", "who", "y"), *lines])), target="y", group="who")
    train, validation = ({row // 5 for row in rows(dataset, split)} for split in ("train", "validation"))
    assert not train & validation
    assert Counter(labels(dataset, "validation")) == {"a": 10, "b": 10}
    assert dataset.preprocessor.inputs == ["x"]


def test_rows_that_occur_in_two_splits_are_reported():
    numbers_csv("data/train.csv", 20)
    numbers_csv("data/dev.csv", 5, start=17)
    numbers_csv("data/test.csv", 5, start=50)
    dataset = prepared("data", target="y")
    assert dataset.warnings() == ["3 validation rows have the same inputs as a row in train."]


def test_text_rows_count_as_the_same_only_with_their_words_in_the_same_order():
    write("data/train.csv", "x,y\nshe saw him,a\n,b\nthe end,a\n")
    write("data/test.csv", "x,y\nhim saw she,a\nthe end,b\nthe,a\n")
    dataset = prepared("data", target="y", input_kind="text", validation_fraction=0)
    assert dataset.warnings() == ["1 test row has the same inputs as a row in train."]


def test_limit_keeps_every_class_of_a_sorted_file_and_otherwise_the_first_rows():
    dataset = prepared(sorted_file(), target="y", limit=40, validation_fraction=0)
    assert Counter(labels(dataset)) == {"common": 32, "rare": 6, "rarest": 2}
    assert dataset.report.rows_read == sum(counts(dataset)) + dataset.report.beyond_limit
    first = prepared("a.csv", inputs=["x"], target_kind="none", limit=5, validation_fraction=0)
    assert rows(first, "train") == [0, 1, 2, 3, 4]


def test_a_class_that_may_mean_no_label_is_kept_and_named():
    classes = ["yes", "none"] * 10 + ["NA", "na", "NA"]
    dataset = prepared(write("a.csv", csv_text([("x", "y"), *enumerate(classes)])), target="y")
    assert dataset.preprocessor.target_column.values == ["NA", "none", "yes"]
    [warning] = [warning for warning in dataset.warnings() if "no label" in warning]
    assert warning.startswith("'NA' is a class of y, in 3 rows.")


@pytest.mark.parametrize(
    ("settings", "unit"),
    [
        ({"target": ["y", "x"]}, "rows"),
        ({"target": "y", "target_kind": "labels"}, "rows"),
        ({"target": "y", "target_kind": "tags"}, "words"),
    ],
)
def test_other_kinds_of_target_name_doubtful_classes_too(settings, unit):
    classes = ["yes", "no"] * 10 + ["NA", "na", "NA"]
    lines = [(index, "ab"[index % 2], label) for index, label in enumerate(classes)]
    warnings = prepared(write("a.csv", csv_text([("x", "words", "y"), *lines])), **settings).warnings()
    assert any(warning.startswith(f"'NA' is a class of y, in 3 {unit}.") for warning in warnings)
    assert any("one class: NA = na." in warning for warning in warnings)
