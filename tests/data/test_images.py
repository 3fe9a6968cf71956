"""Image folders, and files of arrays."""

import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator.config.data import DataSettings
from orchestrator.data.build import write as writing
from orchestrator.data.read.sources.source import find_source
from tests.data.preparing import counts, everything, labels, prepared, refusal, write

ALL = {"validation_fraction": 0}
PATHS = {**ALL, "kinds": ["photo:image"], "target": "y"}
RED, BLUE = [255, 0, 0], [0, 0, 255]
PIXELS = np.arange(6 * 4 * 4, dtype=np.uint8).reshape(6, 4, 4)
LABELS = np.array([0, 1, 2, 0, 1, 2], np.uint8)


def picture(name, mode="RGB", size=(8, 8), colour="red", **options):
    Image.new(mode, size, colour).save(path := write(name, b""), **options)
    return path


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_images_of_mixed_sizes_and_modes_become_one_shape():
    picture("photos/a/1.png", "RGB", (20, 10), (255, 0, 0))
    picture("photos/a/2.JPG", "CMYK", (12, 30), (0, 0, 0, 255))
    picture("photos/b/3.png", "RGBA", (6, 6), (0, 0, 0, 0))
    picture("photos/b/4.png", "I;16", (9, 9), 32768)
    picture("photos/b/deeper/5", "P", (9, 9), "blue", format="PNG")
    write("photos/a/.DS_Store", b"\0"), write("photos/b/Thumbs.db", b"\0"), write("photos/notes.txt", "hello")
    dataset = prepared("photos", image_size=4, **ALL)
    images = everything(dataset.splits["train"])["image"]
    assert images.shape == (5, 4, 4, 3) and labels(dataset) == list("aabbb")
    assert images[:, 0, 0].tolist() == [[255, 0, 0], [0, 0, 0], [255, 255, 255], [128, 128, 128], [0, 0, 255]]
    assert prepared("photos", **ALL).preprocessor.fields["image"].shape == (9, 9, 3)


def test_a_photo_is_turned_as_its_camera_says():
    image, exif = Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8)), Image.Exif()
    exif[0x0112] = 3
    image.save(write("photos/a/1.png", b""), exif=exif)
    image.save(write("photos/b/1.png", b""))
    assert everything(prepared("photos", **ALL).splits["train"])["image"][0].ravel().tolist() == [
        255,
        255,
        0,
        0,
    ]


def test_split_folders_are_splits_but_a_class_may_be_called_train():
    for name in ("train/bus/1", "train/train/2", "train/train/3", "val/bus/4", "test/train/5"):
        picture(f"photos/{name}.png")
    dataset = prepared("photos")
    assert counts(dataset) == (3, 1, 1) and labels(dataset, "test") == ["train"]
    assert labels(prepared("photos/train", **ALL)) == ["bus", "train", "train"]


def test_an_unreadable_image_stops_the_job_or_is_set_aside(monkeypatch):
    monkeypatch.setattr("orchestrator.data.columns.images.MOST_PIXELS", 10_000)
    picture("photos/a/1.png"), picture("photos/b/1.png"), picture("photos/b/huge.png", size=(101, 100))
    write("photos/a/cut.jpg", picture("whole.jpg", size=(64, 64)).read_bytes()[:-30])
    assert "photos/a/cut.jpg: the image cannot be read" in refusal("photos", **ALL).replace("\\", "/")
    dataset = prepared("photos", on_bad_row="skip", **ALL)
    assert labels(dataset) == ["a", "b"] and dataset.report.set_aside == 2
    assert "more pixels than the limit" in (dataset.folder / "set-aside.jsonl").read_text(encoding="utf-8")


def test_moving_an_image_to_another_class_changes_the_fingerprint():
    picture("photos/a/1.png"), picture("photos/b/3.png")
    moved = picture("photos/a/2.png")
    before = prepared("photos", **ALL).fingerprint
    moved.rename("photos/b/2.png")
    assert prepared("photos", **ALL).fingerprint != before


def paths_table():
    picture("1.png"), picture("사진/2.png")
    return write("a.csv", "photo,y\n1.png,a\n사진/2.png,b\n")


def colours(dataset):
    return everything(dataset.splits["train"])["image"][:, 0, 0].tolist()


def test_images_that_a_table_names_are_part_of_the_data(capsys):
    first = prepared(paths_table(), **PATHS)
    picture("1.png")
    assert prepared("a.csv", **PATHS).cached
    picture("사진/2.png", colour="blue")
    second = prepared("a.csv", preprocessor=first.preprocessor, **PATHS)
    assert colours(second) == [RED, BLUE] and second.fingerprint != first.fingerprint
    assert colours(prepared("a.csv", **PATHS)) == [RED, BLUE]
    assert "What changed: the images that it names." in capsys.readouterr().err
    assert colours(first) == [RED, RED]
    picture("사진/2.png")
    assert prepared("a.csv", **PATHS).fingerprint == first.fingerprint


def test_a_store_outlasts_the_absence_of_all_its_images():
    prepared(paths_table(), **PATHS)
    os.remove("1.png"), os.remove("사진/2.png")
    assert "None of the images" in refusal("a.csv", **PATHS)
    assert prepared(paths_table(), **PATHS).cached


def test_a_named_image_that_was_missing_is_used_once_it_is_there():
    path = paths_table()
    os.remove("1.png")
    assert colours(prepared(path, on_bad_row="skip", **PATHS)) == [RED]
    picture("1.png", colour="blue")
    assert colours(prepared(path, on_bad_row="skip", **PATHS)) == [BLUE, RED]


def test_a_stopped_build_keeps_no_piece_with_an_image_that_has_changed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writing.JoinedPieces, "move_to", lambda *_: 1 / 0)
        prepared(paths_table(), **PATHS)
    picture("1.png", colour="blue")
    assert colours(prepared("a.csv", **PATHS)) == [BLUE, RED]


def test_the_fingerprint_of_an_image_folder_or_an_archive_is_that_of_its_files():
    picture("photos/a/1.png"), picture("photos/b/2.png")
    for path in ("photos", shutil.make_archive("photos", "zip", "photos")):
        files = find_source(DataSettings(path=path), Path("memos"))
        assert prepared(path, **ALL).content_fingerprint == files.fingerprint
        assert prepared(path, **ALL).cached


def test_a_parquet_column_of_encoded_images_is_an_image():
    cells = [{"bytes": picture("1.png").read_bytes(), "path": "1.png"}] * 2
    pq.write_table(pa.table({"photo": cells, "y": ["a", "b"]}), "a.parquet")
    assert everything(prepared("a.parquet", target="y", **ALL).splits["train"])["image"].shape == (2, 8, 8, 3)


def test_an_idx_folder_and_a_keras_npz_file_give_the_same_rows():
    write("idx/train-images-idx3-ubyte.gz", gzip.compress(idx(PIXELS)))
    write("idx/train-labels-idx1-ubyte.gz", gzip.compress(idx(LABELS)))
    write("idx/t10k-images-idx3-ubyte", idx(PIXELS[:2])), write("idx/t10k-labels-idx1-ubyte", idx(LABELS[:2]))
    np.savez("a.npz", x_train=PIXELS, y_train=LABELS[:, None], x_test=PIXELS[:2], y_test=np.eye(3)[:2])
    for path in ("idx", "a.npz"):
        dataset = prepared(path, source="mnist", **ALL)
        assert counts(dataset) == (6, 0, 2) and labels(dataset) == list("012012")
        np.testing.assert_array_equal(everything(dataset.splits["train"])["image"][..., 0], PIXELS)
    assert prepared("a.npz", image_size=2, **ALL).preprocessor.fields["image"].shape == (2, 2, 1)


def test_damaged_array_files_are_refused():
    assert "damaged IDX" in refusal(write("train-images-idx3-ubyte", idx(PIXELS)[:-1]))
    np.savez("short.npz", x_train=PIXELS, y_train=LABELS[:5])
    assert "image has 6, label has 5" in refusal("short.npz")
    np.savez("objects.npz", x_train=np.array([{}]), y_train=LABELS[:1])
    assert "cannot be read" in refusal("objects.npz")


def cifar_archive(batch):
    with tarfile.open("cifar.tar.gz", "w:gz") as tar:
        for name in ("data_batch_1", "test_batch", "batches.meta"):
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content := pickle.dumps(batch, protocol=3))
            tar.addfile(member, io.BytesIO(content))
    return "cifar.tar.gz"


def test_cifar_batches_are_read_without_running_what_a_pickle_names():
    red = np.repeat(np.array([[255, 0, 0]] * 2, np.uint8), 1024, axis=1)
    dataset = prepared(cifar_archive({"data": red, "labels": [3, 5]}), **ALL)
    assert counts(dataset) == (2, 0, 2) and labels(dataset) == ["cat", "dog"]
    assert everything(dataset.splits["test"])["image"][0, 31, 31].tolist() == [255, 0, 0]
    assert "it names builtins.print" in refusal(cifar_archive({"data": print}))


def test_digits_are_images_over_the_full_range_also_at_prediction():
    dataset = prepared(source="digits")
    assert sum(counts(dataset)) == 1797 and everything(dataset.splits["train"])["image"].max() == 255
    for raw in (np.full((1, 8, 8), 16.0), np.full((1, 64), 16), np.full((8, 8), 16)):
        encoded = everything(dataset.preprocessor.encode(raw))["image"]
        assert np.array_equal(encoded, np.full((1, 8, 8, 1), 255))
