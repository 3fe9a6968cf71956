"""The preprocessor away from its training data: in prediction, and in later runs."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError
from tests.data.preparing import csv_text, everything, labels, prepared, write

ROWS = [(index + 0.5, "uv"[index % 2], f"sentence number {index}", "ab"[index % 2]) for index in range(30)]
ALL = {"target": "y", "validation_fraction": 0}


@pytest.fixture
def dataset():
    return prepared(write("a.csv", csv_text([("x", "c", "t", "y"), *ROWS])), **ALL)


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for key in batch:
        np.testing.assert_array_equal(batch[key], expected[key])


def test_a_saved_preprocessor_encodes_as_training_did_without_the_cache(dataset):
    stored = everything(dataset.splits["train"])
    dataset.preprocessor.save(Path("saved"))
    shutil.rmtree(".orchestrator", ignore_errors=True)
    loaded = Preprocessor.load(Path("saved"))
    assert loaded == dataset.preprocessor
    [(table, rows)] = loaded.read("a.csv", with_target=True)
    assert table.column_names == ["x", "c", "t", "y"]
    assert_same(everything(rows), stored)
    del stored["target"]
    records = [dict(zip("XCT", row, strict=False)) for row in ROWS]
    for raw in (table, table.to_pydict(), table.to_pandas(), records, [row[:3] for row in ROWS]):
        assert_same(everything(loaded.encode(raw)), stored)


def test_a_file_to_predict_for_may_have_another_form_and_no_target(dataset):
    lines = [(t, str(x).replace(".", ","), c) for x, c, t, _ in ROWS]
    path = write("b.csv", csv_text([("T", "X", "C"), *lines], delimiter=";"), "utf-16")
    [(_, rows)] = dataset.preprocessor.read(path)
    assert_same(everything(rows), everything(dataset.preprocessor.encode([row[:3] for row in ROWS])))


def test_prediction_never_drops_a_row_or_a_column_in_silence(dataset, capsys):
    def read(content, **options):
        return list(dataset.preprocessor.read(write("b.txt", content), **options))

    with pytest.raises(UserError, match="line 3: expected 3 fields"):
        read("x,c,t\n1,u,hi\n2,v\n")
    with pytest.raises(UserError, match=r"has no column t.*\nThe run needs x, c, t"):
        read("x,c\n1,u\n")
    with pytest.raises(UserError, match="has no column x"):
        read('{"other": 1}\n')
    with pytest.raises(UserError, match="line 2: the target y is 'z', which is not one of the run's classes"):
        read("x,c,t,y\n1,u,hi,z\n", with_target=True)
    with pytest.raises(UserError, match="item 1: x is 'oops', which is no number"):
        read('{"x": "oops", "c": "u"}\n')
    assert "lacks t" in capsys.readouterr().err


def test_a_run_that_skipped_bad_rows_skips_them_in_prediction_and_says_so(capsys):
    path = write("a.csv", "x,y\n1,a\n2\n3,b\n")
    [(table, rows)] = prepared(path, on_bad_row="skip", **ALL).preprocessor.read(path)
    assert table["x"].to_pylist() == ["1", "3"] and len(rows) == 2
    assert "Skipped 1 bad row," in capsys.readouterr().err


def test_an_image_may_come_as_a_path_bytes_an_array_or_a_folder():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8))
    image.save(path := write("photos/a/1.png", b""))
    dataset = prepared("photos", image_size=4, target_kind="none", validation_fraction=0)
    expected, encode = {"image": everything(dataset.splits["train"])["image"]}, dataset.preprocessor.encode
    pixels = np.asarray(image)
    for raw in (path, [str(path)], [path.read_bytes()], [image], pixels, pixels[None] / 255):
        assert_same(everything(encode(raw)), expected)
    for location in (path, "photos", "photos/*/*.png"):
        [(_, rows)] = dataset.preprocessor.read(location)
        assert_same(everything(rows), expected)
    with pytest.raises(UserError, match="row 2: the image cannot be read"):
        encode(pa.table({"image": [str(path), "gone.png"]}))


def test_a_given_preprocessor_finds_its_store_or_builds_the_same_one(dataset):
    assert prepared("a.csv", preprocessor=dataset.preprocessor, **ALL).folder == dataset.folder
    rebuilt = prepared("a.csv", preprocessor=dataset.preprocessor, cache_dir="elsewhere", **ALL)
    assert rebuilt.preprocessor == dataset.preprocessor and rebuilt.fingerprint == dataset.fingerprint
    assert_same(everything(rebuilt.splits["train"]), everything(dataset.splits["train"]))


def test_a_given_preprocessor_is_not_fitted_again_on_new_data(dataset):
    path = write("b.csv", "x,c,t,y\n900,v,new words,b\n901,v,more words,a\n")
    again = prepared(path, preprocessor=dataset.preprocessor, **ALL)
    assert again.preprocessor == dataset.preprocessor and labels(again) == ["b", "a"]


def test_other_columns_and_classes_still_get_the_given_vocabulary(dataset):
    path = write("b.csv", "review,y\nnew words,good\nmore words,bad\n")
    again = prepared(path, preprocessor=dataset.preprocessor, input_kind="text", **ALL)
    assert again.preprocessor.tokenizer == dataset.preprocessor.tokenizer
    assert again.preprocessor.classes == ["bad", "good"]
