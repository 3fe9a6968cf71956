"""A few seeded cases of each target. The benchmark `fuzz` runs many, under caps on time and memory."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.presets.layouts import read_preset
from orchestrator.errors import UserError
from tests.data.preparing import everything, labels, prepared, raw_values, refusal, write
from tests.fuzz.cases import TARGETS, run_case
from tests.tiny_encoders import image_encoder, text_encoder

pytestmark = pytest.mark.usefixtures("workdir")
ALL_ROWS = {"target": "y", "validation_fraction": 0}


def arrow_file(table):
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write_table(table)
    return "a.arrow"


def json_lines(*records):
    return write("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_gives_rows_or_a_clear_error(target, tmp_path, monkeypatch):
    """Each case asserts that its rows add up and are finite, and lets any other error than ours through."""
    for seed in range(6):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        run_case(target, seed)


def test_a_quote_can_be_the_delimiter():
    dataset = prepared(write("a.csv", 'x"y\n1"a\n2"b\n'), delimiter='"', **ALL_ROWS)
    assert labels(dataset) == ["a", "b"]


def test_json_lists_keep_their_places_after_a_leading_null():
    path = json_lines({"v": [None, 1.5], "y": "a"}, {"v": [2, 2.5], "y": "b"}, {"v": [4, 3.5], "y": "a"})
    dataset = prepared(path, **ALL_ROWS)
    vector = dataset.preprocessor.columns[0]
    values = everything(dataset.splits["train"])["numbers"][:, :2] * vector.scale + vector.mean
    np.testing.assert_allclose(values, [[3, 1.5], [2, 2.5], [4, 3.5]], rtol=1e-6)


@pytest.mark.parametrize("line", ["null", '{"x":' * 50_000 + "1" + "}" * 50_000], ids=["null", "deep"])
def test_a_json_line_that_arrow_cannot_take_is_a_bad_row(line):
    path = write("a.jsonl", f'{{"x": 1, "y": "a"}}\n{line}\n{{"x": 2, "y": "b"}}\n')
    assert "a.jsonl, line 2: it is not a JSON object" in refusal(path, **ALL_ROWS)


def test_a_deeply_nested_cell_does_not_keep_the_other_columns_from_being_read():
    deep = json.loads("[" * 150 + "1" + "]" * 150)
    path = json_lines({"x": 1, "z": deep, "y": "a"}, {"x": 2, "z": deep, "y": "b"})
    assert raw_values(prepared(path, inputs=["x"], **ALL_ROWS)).tolist() == [1, 2]


def test_columns_of_views_are_read_as_their_values():
    words = pa.array(["a", "b", None, "a"], pa.string_view())
    lists = pa.array([[1.5, 2], [3, 4], None, [5, 6]], pa.list_view(pa.float64()))
    dataset = prepared(arrow_file(pa.table({"v": lists, "y": words})), on_bad_row="skip", **ALL_ROWS)
    assert labels(dataset) == ["a", "b", "a"] and raw_values(dataset) == pytest.approx([1.5, 3, 5])


def test_an_arrow_file_with_a_damaged_offset_is_refused():
    path = Path(arrow_file(pa.table({"x": [1, 2], "y": ["abcde", "fg"]})))
    offsets = np.array([0, 5, 7], "<i4").tobytes()
    write(path, path.read_bytes().replace(offsets, np.array([0, 2**30, 7], "<i4").tobytes()))
    assert "a.arrow is a damaged Arrow file" in refusal(path, **ALL_ROWS)


def test_two_typed_columns_of_one_name_are_refused():
    table = pa.table([[1, 2], ["a", "b"], ["b", "a"]], ["x", "y", "y"])
    assert "a.arrow has two columns named y" in refusal(arrow_file(table), **ALL_ROWS)


def test_parquet_text_that_is_not_utf8_is_named_by_its_row():
    pq.write_table(pa.table({"x": ["p", "q"], "y": ["a", "b"]}), "good.parquet")
    broken = pa.array([b"p", "가".encode("cp949")]).view(pa.string())
    pq.write_table(pa.table({"x": broken, "y": ["a", "b"]}), "a.parquet")
    assert "a.parquet, row 2: x holds bytes that are not UTF-8" in refusal("a.parquet", **ALL_ROWS)
    with pytest.raises(UserError, match="row 2: x holds bytes that are not UTF-8"):
        list(prepared("good.parquet", **ALL_ROWS).preprocessor.read("a.parquet"))


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.zeros((2, 0)), "has the shape (2, 0)"),
        (np.zeros(()), "has the shape ()"),
        (np.zeros(2, complex), "holds complex128"),
        (np.zeros((2, 2), "M8[s]"), "holds datetime64[s]"),
    ],
)
def test_an_array_that_is_no_column_is_refused(x, cause):
    np.savez("a.npz", x=x, y=[0, 1])
    assert f"The array x of a.npz {cause}" in refusal("a.npz")


@pytest.mark.parametrize("member", [b"no array", b"\x93NUMPY\x01\x00\x04\x00{'a\n"])
def test_an_npz_with_a_damaged_member_is_refused(member):
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("x.npy", member)
    assert "a.npz cannot be read" in refusal("a.npz")


def test_a_pickle_that_states_an_impossible_length_is_refused():
    assert "is not a batch of CIFAR-10" in refusal(write("data_batch_1", b"\x80\x04\x95" + b"\xff" * 8))


@pytest.mark.parametrize("names", [("a", "a/b.csv"), ("a/b.csv", "a"), ("x" * 300,)])
def test_an_archive_whose_names_cannot_be_files_is_refused(names):
    with tarfile.open("a.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert "a.tar cannot be unpacked" in refusal("a.tar")


@pytest.mark.parametrize("vocabulary", ["[UNK]\n[CLS]\n[SEP]\n" + "가" * 30_000, "[UNK]\na\nb\n"], ids=len)
def test_a_vocabulary_without_line_ends_or_special_tokens_is_refused(vocabulary, tmp_path):
    write(text_encoder(tmp_path / "encoder") / "vocab.txt", vocabulary)
    with pytest.raises(UserError, match="is no vocabulary of BERT's"):
        read_preset("encoder")


@pytest.mark.parametrize("told", [{"image_std": [1, 1]}, {"image_std": [0] * 3}, {"rescale_factor": np.nan}])
def test_a_preset_whose_pixels_cannot_be_scaled_is_refused(told, tmp_path):
    write(image_encoder(tmp_path / "encoder") / "preprocessor_config.json", json.dumps(told))
    with pytest.raises(UserError, match="lack a value or have a wrong one"):
        read_preset("encoder")


def test_an_array_column_of_empty_lists_is_refused():
    path = json_lines({"v": [[]], "y": "a"}, {"v": [[]], "y": "b"})
    assert "v holds mostly empty lists" in refusal(path, kinds=["v:array"], **ALL_ROWS)


def test_one_damaged_number_does_not_change_the_columns_of_a_conllu_file():
    rest = "\t_" * 6
    text = f"1\t나\t나\tPRON{rest}\n2\t가\t가\tVERB{rest}\n\n" * 4
    dataset = prepared(write("a.conllu", "\x1b[31m" + text), target_kind="tags", validation_fraction=0)
    assert list(dataset.preprocessor.target_column.values) == ["PRON", "VERB"]


def test_broken_bytes_in_a_conll_file_make_a_bad_row():
    content = "서울에서 B-LOC\n왔습니다 O\n\n".encode() * 3 + b"a\xff O\n"
    message = refusal(write("a.conll", content), target_kind="tags", encoding="utf-8")
    assert "a.conll, line 10: it holds bytes" in message
