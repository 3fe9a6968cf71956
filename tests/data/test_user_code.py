"""The user's own source and preparation step."""

import textwrap
from pathlib import Path

import numpy as np
import pytest

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import Field
from orchestrator.errors import UserError
from tests.data.preparing import counts, everything, labels, numbers_csv, prepared, raw_values, refusal, write

MINE = {"source": "mine.rows", "validation_fraction": 0}
INDEXED = """
    class Squares:
        classes = ["even", "odd", "never drawn"]
        reads = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.reads += 1
            return np.array([index, index % 7], np.float32), self.classes[index % 2]

    rows = Squares()
"""


def module(source):
    imports = "import numpy as np, pyarrow as pa, pyarrow.compute as pc\n"
    arrays = "x, y = np.arange(12.0).reshape(6, 2), np.arange(6) % 2\n"
    write("mine.py", imports + arrays + textwrap.dedent(source))


@pytest.mark.parametrize("returned", ["x, y", "{'x': x, 'label': y}", "list(zip(x, y))"])
def test_arrays_reach_the_batch_unchanged(returned):
    module(f"def rows(): return {returned}")
    dataset = prepared(**MINE)
    assert dataset.preprocessor.fields["x"] == Field("array", (2,), "float32")
    assert everything(dataset.splits["train"])["x"].ravel().tolist() == list(range(12))
    assert labels(dataset) == list("010101")


@pytest.mark.parametrize("returned", ["(x, y), (x[:2], y[:2])", "{'train': (x, y), 'test': (x[:2], y[:2])}"])
def test_a_source_may_bring_its_own_splits(returned):
    module(f"def rows(): return {returned}")
    assert counts(prepared(**MINE)) == (6, 0, 2)


def test_a_table_is_prepared_like_a_file():
    module("def rows(): return pa.table({'size': x[:, 0], 'colour': ['red', 'blue'] * 3, 'kind': y})")
    assert prepared(target="kind", **MINE).preprocessor.kinds == {"size": "number", "colour": "category"}


@pytest.mark.parametrize(
    "returned",
    [
        "{'size': list(x[:, 0]), 'label': y}",
        "[{'size': size, 'label': 'ab'[size > 5]} for size in range(0, 12, 2)]",
    ],
)
def test_a_functions_numbers_are_scaled_when_they_are_declared_as_numbers(returned):
    module(f"def rows(): return {returned}")
    numbers = everything(prepared(kinds=["size:number"], **MINE).splits["train"])["numbers"].ravel()
    np.testing.assert_allclose(numbers, (np.arange(6) - 2.5) / np.arange(6).std(), rtol=1e-5)


@pytest.mark.slow
def test_a_finite_tf_dataset_is_stored_whether_batched_or_not():
    start = (
        "import tensorflow as tf\ndata = tf.data.Dataset.from_tensor_slices((x, y))\ndef rows(): return data"
    )
    for ending in ("", ".batch(4)"):
        module(start + ending)
        assert everything(prepared(**MINE).splits["train"])["x"].ravel().tolist() == list(range(12))
    module(start + ".map(lambda x, y: ({'ids': tf.range(1, y + 3), 'words': 'good day'}, y))")
    dataset = prepared(inputs=["ids", "words"], kinds=["words:text"], **MINE)
    assert everything(dataset.splits["train"])["tokens_0"][:2].tolist() == [[1, 2, 0], [1, 2, 3]]
    module(start + ".repeat()")
    assert "never ends" in refusal(**MINE)


def test_a_source_is_called_once_until_its_code_or_its_file_changes():
    source = (
        "def rows(path):\n    open('calls', 'a').write('.')\n    return x * float(open(path).read()), y\n"
    )
    module(source)
    first = prepared(write("factor", "1"), **MINE)
    module(source + "# A comment.")
    assert prepared("factor", **MINE).cached and Path("calls").read_text() == "."
    module(source + "other = 1")
    assert prepared("factor", **MINE).fingerprint == first.fingerprint
    assert prepared(write("factor", "2"), **MINE).fingerprint != first.fingerprint
    assert Path("calls").read_text() == "..."


def test_a_source_outside_the_working_folder_is_not_taken_for_unchanged(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path / "installed")
    write("installed/packaged_source.py", "def rows(): return [1.0, 2.0], [0, 1]")
    assert [prepared(source="packaged_source.rows").cached for _ in range(2)] == [False, True]
    write("installed/packaged_source.py", "def rows(): return [1.0, 3.0], [0, 1]")
    assert not prepared(source="packaged_source.rows").cached
    monkeypatch.setattr("__main__.rows", lambda: ([1.0, 2.0], [0, 1]), raising=False)
    assert [prepared(source="__main__.rows").cached for _ in range(2)] == [False, False]


def test_an_object_with_a_length_and_an_index_is_read_as_needed():
    module(INDEXED)
    dataset = prepared(source="mine.rows")
    source = dataset.splits["train"].selection.source
    assert counts(dataset) == (90_000, 10_000, 0) and source.reads <= 1000
    assert dataset.preprocessor.classes == ["even", "never drawn", "odd"]
    batch = dataset.splits["validation"].take(np.array([5, 9999]))
    assert (batch["x"][:, 0] % 2 * 2 == batch["target"]).all() and source.reads <= 1002
    resumed = prepared(source="mine.rows", preprocessor=dataset.preprocessor)
    assert (resumed.fingerprint, resumed.preprocessor) == (dataset.fingerprint, dataset.preprocessor)


def test_a_wrong_source_is_refused_and_an_error_in_it_keeps_its_traceback():
    module("def rows(): return 3")
    assert "returned int" in refusal(**MINE)
    module("def rows(): return 1 / 0")
    with pytest.raises(ZeroDivisionError):
        prepared(**MINE)


def test_a_step_sees_typed_columns_is_cached_and_runs_again_in_prediction():
    module("""
        def step(batch):
            open("calls", "a").write(".")
            return batch.append_column("double", pc.multiply(batch["x"], 2))
    """)
    settings = {"transform": "mine.step", "inputs": ["double"], "target": "y", "validation_fraction": 0}
    dataset = prepared(numbers_csv(rows=3), **settings)
    assert raw_values(dataset) == pytest.approx([0, 3, 6], abs=1e-5)
    assert prepared("data.csv", **settings).cached and Path("calls").read_text() == "."
    loaded = Preprocessor.load(dataset.folder)
    assert loaded.raw_kinds == {"x": "number"}
    [(table, rows)] = loaded.read(write("new.csv", "X\n1.5\n"))
    assert table.column_names == ["X"] and everything(rows)["numbers"].tolist() == [[0]]


def test_a_step_may_remove_rows_and_that_is_said():
    module("def step(batch): return batch.filter(pc.greater(batch['x'], 5))")
    dataset = prepared(numbers_csv(rows=10), transform="mine.step", target="y", validation_fraction=0)
    assert counts(dataset) == (6, 0, 0) and "mine.step turned 10 rows into 6." in dataset.report.remarks
    with pytest.raises(UserError, match="turned 2 rows into 1"):
        dataset.preprocessor.encode({"x": [1, 9]})


def test_a_step_that_returns_nothing_is_refused():
    module("def step(batch): pass")
    assert "returned NoneType" in refusal(numbers_csv(), transform="mine.step", target="y")
