"""Cells mean in prediction, and in a later run, what they meant in training."""

import json

import numpy as np
import pytest

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import measure_drift
from orchestrator.errors import UserError
from tests.data.preparing import csv_text, everything, numbers_csv, prepared, write
from tests.data.test_user_code import module

ALL = {"target": "y", "validation_fraction": 0}
AS_TEXT = {"input_kind": "text", "vocabulary_size": 300, **ALL}


def table(name="data.csv", **columns):
    rows = zip(*columns.values(), "ab" * 50, strict=False)
    return write(name, csv_text([(*columns, "y"), *rows]))


@pytest.mark.parametrize(("name", "cells"), [("x", ["[4, 17, 9]", "[5]"]), ("ids", ["4 17 9", "5 0"])])
def test_token_ids_are_not_tokenised_again(name, cells):
    dataset = prepared(table(**{name: cells}), **AS_TEXT)
    assert everything(dataset.splits["train"])["tokens_0"].tolist() == [[4, 17, 9], [5, 0, 0]]


def test_a_run_that_read_ids_as_text_goes_on_doing_so():
    path = table(x=["[4, 17, 9]", "[5]"])
    earlier = prepared(path, kinds=["x:text"], **AS_TEXT).preprocessor
    assert prepared(path, preprocessor=earlier, **AS_TEXT).preprocessor.kinds == {"x": "text"}


def test_bare_numbers_read_as_text_are_warned_of():
    assert "x:tokens" in "".join(prepared(table(x=["4 17 9", "5 6"]), **AS_TEXT).warnings())


@pytest.mark.parametrize(
    ("kind", "cells"), [("number", range(30)), ("date", [f"2024-03-{day:02}" for day in range(1, 31)])]
)
def test_prediction_takes_only_the_stray_cells_that_training_had(kind, cells):
    preprocessor = Preprocessor.load(prepared(table(x=[*cells, "unknown"]), **ALL).folder)
    assert (
        everything(preprocessor.encode({"x": ["unknown", "NA", None]}))["numbers"][:, -1].tolist() == [1] * 3
    )
    assert sum(len(rows) for _, rows in preprocessor.read("data.csv")) == 31
    with pytest.raises(UserError, match=f"row 2: x is 'abc', which is no {kind}"):
        preprocessor.encode({"x": ["unknown", "abc"]})
    with pytest.raises(UserError, match=f"line 2: x is 'abc', which is no {kind}"):
        list(preprocessor.read(table("new.csv", x=["abc"])))


def test_a_step_is_not_given_a_word_as_a_missing_number():
    module("def step(batch): return batch")
    preprocessor = prepared(numbers_csv(), transform="mine.step", **ALL).preprocessor
    with pytest.raises(UserError, match="x is 'abc', which is no number"):
        preprocessor.encode({"x": ["abc"]})


def test_a_preprocessor_of_the_first_format_reads_its_own_file_and_keeps_labels_as_text():
    rows = [("x", "y"), *((index, index % 2) for index in range(30)), ("unknown", 0)]
    folder = prepared(write("data.csv", csv_text(rows)), **ALL).folder
    assert Preprocessor.load(folder).target_column.numbers == {"0": 0, "1": 1}
    stored = json.loads((folder / "preprocessor.json").read_bytes())
    del stored["columns"][0]["strays"], stored["target"]["typed"]
    write("old/preprocessor.json", json.dumps(stored | {"format": 1}))
    old = Preprocessor.load(folder.cwd() / "old")
    assert old.target_column.numbers is None
    assert sum(len(rows) for _, rows in old.read("data.csv")) == 31


def test_a_kept_scaling_is_measured_and_can_be_fitted_anew():
    sizes, colours = np.arange(40.0), ["red", "blue"] * 20
    first = prepared(
        table(x=["", *sizes[1:]], same=sizes / 2, colour=colours), inputs=["x", "same", "colour"], **ALL
    )
    assert not any(drift.is_far for drift in measure_drift(first))
    path = table("new.csv", x=sizes * 1000, same=sizes / 2, colour=["red"] * 40)
    kept = prepared(path, preprocessor=first.preprocessor, **ALL)
    [far] = [drift for drift in measure_drift(kept) if drift.is_far]
    assert (far.name, far.median) == ("x", pytest.approx(19_500))
    refitted = prepared(path, preprocessor=first.preprocessor, refit_scaling=True, **ALL).preprocessor
    assert refitted.columns[0].mean == [19_500] and refitted.fields == first.preprocessor.fields
    assert refitted.columns[2].values == ["blue", "red"]
