"""Stored rows are used again only while the user's source and step would give the same."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.config.data import DataSettings
from orchestrator.data.prepare import prepare
from tests.data.preparing import counts, everything, labels, numbers_csv, prepared, raw_values, refusal, write
from tests.data.test_user_code import MINE, module

STEP = {"transform": "mine.step", "inputs": ["scaled"], "target": "y", "validation_fraction": 0}
SCALING_STEP = """
    def step(batch):
        return batch.append_column("scaled", pc.multiply(batch["x"], float(open("factor").read())))
"""
TF = "import tensorflow as tf, keras\ndata = tf.data.Dataset.from_tensor_slices((x, y))\n"
BATCHES = """
    import keras

    class Batches(keras.utils.PyDataset):
        order = np.arange(6)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            rows = self.order[4 * index : 4 * index + 4]
            return x[rows] + NOISE * np.random.rand(), y[rows]

        def on_epoch_end(self):
            self.order = self.order[::-1]

    def rows(): return Batches()
"""


def inputs(dataset):
    return everything(dataset.splits["train"])["x"].ravel().tolist()


def parquet(name, factor):
    pq.write_table(pa.table({"factor": [factor]}), name)


@pytest.mark.parametrize(
    "source",
    [
        "def rows(): return x * float(open('factor').read()), y",
        "def rows(): return x * np.loadtxt('fac' + 'tor'), y",
        "FACTOR = float(open('factor').read())\ndef rows(): return x * FACTOR, y",
    ],
)
def test_a_source_runs_again_when_a_file_that_it_opens_changes(source):
    module(source)
    write("factor", "1")
    first = prepared(**MINE)
    assert prepared(**MINE).cached
    write("factor", "2")
    second = prepared(**MINE)
    assert inputs(second) == list(range(0, 24, 2)) and second.fingerprint != first.fingerprint


def test_a_new_file_in_a_folder_that_a_source_lists_counts():
    module("import glob\ndef rows(): return x * sum(np.loadtxt(f) for f in glob.glob('parts/*')), y")
    write("parts/a", "1")
    prepared(**MINE)
    write("parts/b", "2")
    assert inputs(prepared(**MINE)) == list(range(0, 36, 3))


def test_a_source_that_reads_in_native_code_is_called_to_compare_unless_its_files_are_named(monkeypatch):
    module("""
        import os, pyarrow.parquet as pq
        def rows():
            open("calls", "a").write(".")
            return x * pq.read_table(os.environ["FACTOR_FILE"])["factor"][0].as_py(), y
    """)
    monkeypatch.setenv("FACTOR_FILE", "f.parquet")
    for settings in ({}, {"reads": ["f.parquet"]}):
        parquet("f.parquet", 1)
        prepared(**MINE, **settings)
        os.remove("calls")
        assert prepared(**MINE, **settings).cached and Path("calls").exists() == (not settings)
        parquet("f.parquet", 2)
        assert inputs(prepared(**MINE, **settings)) == list(range(0, 24, 2))


def test_a_source_that_draws_without_a_seed_keeps_its_rows_so_that_its_run_continues(capsys):
    module("import pandas as pd\ndef rows(): return pd.DataFrame(np.random.rand(6, 2)).values, y")
    first, second = prepared(**MINE), prepared(**MINE)
    assert second.cached and inputs(second) == inputs(first)
    assert "gives other rows at each call" in capsys.readouterr().err


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs Linux's RAM disk")
def test_a_file_on_the_ram_disk_is_data_too():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        factor = write(Path(folder, "factor"), "1")
        module(SCALING_STEP.replace('"factor"', repr(str(factor))))
        prepared(numbers_csv(rows=3), **STEP)
        write(factor, "2.0")
        assert raw_values(prepared("data.csv", **STEP)) == pytest.approx([0, 3, 6], abs=1e-5)


def test_a_file_that_a_step_reads_is_part_of_the_data():
    module(SCALING_STEP)
    write("factor", "1")
    first = prepared(numbers_csv(rows=3), **STEP)
    assert prepared("data.csv", **STEP).cached
    write("factor", "2")
    second = prepared("data.csv", **STEP)
    assert raw_values(second) == pytest.approx([0, 3, 6], abs=1e-5)
    assert second.fingerprint != first.fingerprint


def test_a_step_that_reads_in_native_code_is_watched_by_the_paths_in_its_code(capsys):
    read = 'pq.read_table("f.parquet")["factor"][0]'
    module("\n    import pyarrow.parquet as pq" + SCALING_STEP.replace('float(open("factor").read())', read))
    parquet("f.parquet", 1.0)
    prepared(numbers_csv(rows=3), **STEP)
    assert prepared("data.csv", **STEP).cached and "may read other files unseen" in capsys.readouterr().err
    parquet("f.parquet", 2.0)
    assert raw_values(prepared("data.csv", **STEP)) == pytest.approx([0, 3, 6], abs=1e-5)


def test_data_is_known_by_the_fingerprint_that_leaves_out_the_side_files():
    module(SCALING_STEP)
    write("factor", "1")
    plain = prepared(numbers_csv(), target="y").fingerprint
    settings = DataSettings(path="data.csv", **STEP)
    assert prepare(settings).fingerprint != plain
    assert prepare(settings).under_fingerprint(plain).fingerprint == plain


def test_an_indexed_source_that_draws_at_random_is_warned_of():
    source = """
        class Rows:
            def __len__(self): return 6
            def __getitem__(self, index): return x[index]{}, y[index]
        rows = Rows()
    """
    for noise in ("", " + np.random.rand()"):
        module(source.format(noise))
        assert any("gives another row" in text for text in prepared(**MINE).warnings()) == bool(noise)


def test_a_py_dataset_gives_the_rows_of_its_batches():
    module(BATCHES.replace("NOISE", "0"))
    dataset = prepared(**MINE)
    assert inputs(dataset) == list(range(12)) and labels(dataset) == list("010101")
    module(BATCHES.replace("NOISE", "1"))
    assert "data.batch_transform" in refusal(**MINE)


@pytest.mark.parametrize(
    "ending", [".batch(4, drop_remainder=True)", ".shuffle(6).batch(4, True).prefetch(1)"]
)
def test_full_batches_give_their_rows(ending):
    module(f"{TF}def rows(): return data{ending}")
    dataset = prepared(**MINE)
    batch = everything(dataset.splits["train"])
    assert counts(dataset) == (4, 0, 0) and "drop_remainder" in "".join(dataset.report.remarks)
    assert [str(int(row[0]) // 2 % 2) for row in batch["x"]] == labels(dataset)


def test_rows_whose_parts_are_equally_long_are_not_taken_for_batches():
    module(f"{TF}def rows(): return data.map(lambda x, y: (x, x))")
    assert counts(prepared(target_kind="number", **MINE)) == (6, 0, 0)


@pytest.mark.parametrize(
    "noisy", ["x + tf.random.normal([2], dtype=x.dtype)", "layer(x, training=True)"], ids=["op", "layer"]
)
def test_a_random_map_is_refused_unless_one_draw_is_asked_for(noisy):
    # Under the global seed of an earlier test, every pass would draw the same numbers.
    layer = "tf.random.set_seed(None)\nlayer = keras.layers.GaussianNoise(1.0, seed=1)\n"
    module(f"{TF}{layer}def rows(): return data.map(lambda x, y: ({noisy}, y))")
    assert "data.freeze_random=true" in refusal(**MINE)
    assert counts(prepared(freeze_random=True, **MINE)) == (6, 0, 0)


def test_a_shuffle_keeps_its_store():
    module(f"{TF}def rows(): return data.shuffle(6).batch(4)")
    first, second = prepared(**MINE), prepared(**MINE)
    assert sorted(inputs(first)) == list(range(12))
    assert second.cached and second.fingerprint == first.fingerprint


@pytest.mark.slow
def test_a_source_imports_tensorflow_without_its_messages(cli_process):
    module(f"{TF}def rows(): return data")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    done = cli_process("prepare", "data.source=mine.rows", env=environment)
    assert done.returncode == 0 and done.stderr.count(".cc:") == 0 and "absl" not in done.stderr
