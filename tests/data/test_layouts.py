"""Data sets laid out as they are published."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from tests.data.preparing import (
    counts,
    csv_text,
    everything,
    labels,
    numbers_csv,
    prepared,
    raw_values,
    refusal,
    texts,
    write,
)

ALL = {"validation_fraction": 0}
IMAGES = {**ALL, "input_kind": "image"}
TEXTS = {**ALL, "input_kind": "text"}
TRANSLATION = {**TEXTS, "inputs": ["de"], "target": "fr", "target_kind": "text"}


def shade(name, value=200):
    Image.new("L", (2, 2), value).save(write(name, b""))


def shades(dataset, split="train"):
    return everything(dataset.splits[split])["image"][:, 0, 0, 0].tolist()


def remarks(dataset):
    return " ".join(dataset.report.remarks)


@pytest.mark.parametrize(
    "names",
    [
        ("훈련용", "검증용", "시험용"),
        ("1.학습데이터", "2.검증 세트", "3.평가"),
        ("trainset", "eval", "TestData"),
    ],
)
def test_split_names_in_korean_and_english_are_splits_for_files_and_folders(names):
    for rows, name in zip((6, 4, 2), names, strict=True):
        numbers_csv(f"tables/{name}.tsv", rows)
        for index in range(rows):
            shade(f"photos/{name}/{'사과배'[index % 2]}/{index}.bmp")
    assert counts(prepared("tables", target="y")) == (6, 4, 2)
    assert counts(photos := prepared("photos")) == (6, 4, 2) and photos.preprocessor.classes == ["과", "사"]


def test_a_word_that_only_ends_like_a_split_is_none():
    numbers_csv("set/영화평가.csv", 4), numbers_csv("set/contest.csv", 6)
    assert counts(prepared("set", target="y", **ALL)) == (10, 0, 0)


def test_a_file_renamed_to_another_split_is_prepared_again():
    numbers_csv("set/학습.csv", 6), (other := numbers_csv("set/검증.csv", 4))
    assert counts(prepared("set", target="y", **ALL)) == (6, 4, 0)
    other.rename("set/시험.csv")
    assert counts(prepared("set", target="y", **ALL)) == (6, 0, 4)


@pytest.mark.parametrize(
    "pattern",
    ["{split}/{name}", "{name}/{split}", "my_training_set/{split}/raw/{name}", "{split}/{mark}_{name}"],
)
def test_class_folders_are_found_below_above_and_behind_the_marks_of_splits(pattern):
    for split, mark in (("train", "TS"), ("valid", "VS")):
        for name in ("oak", "elm"):
            folder = "set/" + pattern.format(split=split, name=name, mark=mark)
            shade(f"{folder}/1.png"), write(f"set/notes/{split}{name}/1.json", "{}")
    write("set/notes/all.json", "{}")
    dataset = prepared("set")
    assert counts(dataset) == (2, 2, 0) and labels(dataset, "validation") == ["elm", "oak"]


def test_classes_may_have_a_splits_word_in_their_names():
    for name in ("bullet train", "freight train", "test tube", "kite", "oboe", "pier", "yurt"):
        shade(f"set/{name}/1.png")
    assert len(prepared("set", **ALL).preprocessor.classes) == 7


@pytest.mark.parametrize(
    "folders", [["학습"], ["train_images", "test_images"], ["Training", "Validation"], ["."]]
)
def test_images_in_no_class_folders_are_refused_unless_they_need_no_labels(folders):
    for folder in folders:
        shade(f"set/{folder}/oak.1.png"), shade(f"set/{folder}/elm.1.png")
    assert "lie in no class folders" in refusal("set")
    assert counts(prepared("set", target_kind="none", **ALL))[0] == 2


@pytest.mark.parametrize("folder", ["test", "test/unknown", "test/test"])
def test_test_images_without_classes_are_not_scored(folder):
    shade("set/train/oak/1.png"), shade("set/train/elm/1.png"), shade(f"set/{folder}/1.png")
    dataset = prepared("set", **ALL)
    assert counts(dataset) == (2, 0, 0) and f"predict RUN set/{folder}" in remarks(dataset)


@pytest.mark.parametrize("cell", ["pics/{}.png", "pics\\{}.png", "{}.png", "{}"])
def test_a_table_beside_images_gives_their_labels(cell):
    for index in range(6):
        shade(f"set/pics/{index}.png", 40 * index)
    write(
        "set/answers.csv",
        csv_text([("tree", "id"), *((index % 2, cell.format(index)) for index in (5, 2, 3, 0))]),
    )
    dataset = prepared("set", **IMAGES)
    assert shades(dataset) == [200, 80, 120, 0] and labels(dataset) == list("1010")


def test_each_split_takes_the_images_of_its_own_folder_also_in_prediction():
    for split, value in (("train", 100), ("test", 200)):
        shade(f"set/{split}_images/1.png", value), shade(f"set/{split}_images/2.png", value + 1)
    write("set/train.csv", "photo,tree\n2,oak\n1,elm\n"), write("set/test.csv", "photo\n1\n2\n")
    write("set/sample_submission.csv", "photo,tree\n1,oak\n2,oak\n")
    dataset = prepared("set", **IMAGES)
    assert shades(dataset) == [101, 100] and counts(dataset) == (2, 0, 0)
    [(table, rows)] = dataset.preprocessor.read("set/test.csv")
    assert table["photo"].to_pylist() == ["1", "2"] and everything(rows)["image"][:, 0, 0, 0].tolist() == [
        200,
        201,
    ]


def test_metadata_in_each_split_folder_of_an_archive_is_read():
    for split in ("train", "test"):
        rows = [{"file_name": f"{name}.png", "size": size, "label": name} for size, name in enumerate("ab")]
        write(f"set/{split}/metadata.jsonl", "\n".join(map(json.dumps, rows)))
        shade(f"set/{split}/a.png", 50), shade(f"set/{split}/b.png", 60)
    dataset = prepared(shutil.make_archive("packed", "zip", "set"), **IMAGES)
    assert shades(dataset, "test") == [50, 60] and labels(dataset) == ["a", "b"]


def test_an_image_name_that_fits_two_folders_is_refused():
    for folder in ("photos", "masks"):
        shade(f"set/{folder}/p.png"), shade(f"set/{folder}/q.png")
    write("set/labels.csv", "id,label\np,a\nq,b\n")
    assert "may be" in refusal("set", target="label", **IMAGES)


def test_equal_tables_beside_different_images_are_different_data():
    for folder, value in (("one", 50), ("two", 150)):
        shade(f"{folder}/p.png", value), shade(f"{folder}/q.png", value)
        write(f"{folder}/rows.csv", "f,y\np.png,a\nq.png,b\n")
        assert shades(prepared(f"{folder}/rows.csv", target="y", kinds=["f:image"], **ALL)) == [value] * 2


def test_a_chart_beside_a_table_does_not_make_it_a_folder_of_images():
    numbers_csv("set/rows.csv"), shade("set/chart.png")
    assert counts(prepared("set", target="y", **ALL)) == (40, 0, 0)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("test.tsv", "x\tz\n1\t2\n", {}),
        ("test.csv", "x,y\n1,-1\n2,-1\n", {}),
        ("test.csv", "x,y\n1,\n2,\n", {}),
        ("test.jsonl", '{"x": 1}\n{"x": 2, "y": null}\n', {}),
        ("test.csv", "x,y\n1,-1.0\n2,-1.0\n", {"target_kind": "number"}),
        ("test.csv", "4\n5\n", {"columns": ["x", "y"]}),
    ],
)
def test_a_test_split_without_labels_is_not_scored(name, content, settings):
    write("set/train.csv", "x,y\n1,3\n2,4\n"), write(f"set/{name}", content)
    dataset = prepared("set", target="y", **settings, **ALL)
    assert counts(dataset) == (2, 0, 0) and dataset.report.rows_read == 2
    assert f"python -m orchestrator predict RUN set/{name}" in remarks(dataset)


def test_minus_one_is_a_label_where_training_has_it():
    write("set/train.csv", "x,y\n1,-1\n2,1\n"), write("set/test.csv", "x,y\n3,-1\n")
    assert counts(prepared("set", target="y", **ALL)) == (2, 0, 1)


def test_descriptions_licences_and_sample_submissions_are_left_out_and_named(capsys):
    beside = [
        "LICENSE",
        "README.md",
        "cars.names",
        "data_description.txt",
        "데이터 설명서.txt",
        "sampleSubmission.csv",
        "제출양식.csv",
    ]
    for name in beside:
        write(f"set/{name}", "About these data\n")
    numbers_csv("set/submissions_2020.csv")
    dataset = prepared("set", target="y", **ALL)
    assert counts(dataset) == (40, 0, 0)
    assert sorted(dataset.summary()["left_out"]) == sorted(f"set/{name}" for name in beside)
    capsys.readouterr()
    assert prepared("set", target="y", **ALL).cached
    said = capsys.readouterr().err
    assert "Layout: one file (set/submissions_2020.csv)\nClasses: even, odd\nLeft out: set/LICENSE" in said


def test_texts_in_class_folders_are_read_whole_in_any_encoding():
    write("set/train/칭찬/1.txt", "배송이 빠르고\n포장도 좋아요", "cp949")
    write("set/train/불만/2.txt", "too slow, sadly", "utf-16")
    write("set/train/unsup/3.txt", "who knows"), write("set/train/urls.txt", "a list")
    write("set/test/불만/4.txt", "별로예요")
    dataset = prepared("set", **TEXTS)
    assert texts(dataset) == ["too slow, sadly", "배송이 빠르고 포장도 좋아요"] and labels(dataset) == [
        "불만",
        "칭찬",
    ]
    assert counts(dataset) == (2, 0, 1) and len(dataset.report.left_out) == 2
    [(table, _)] = dataset.preprocessor.read("set/test")
    assert table["file"].to_pylist() == ["set/test/불만/4.txt"]


def test_tables_named_txt_in_folders_stay_tables():
    (
        write("set/2020/a.txt", "text\tlabel\nfine\ta\n"),
        write("set/2021/a.txt", "A title\ntext\tlabel\npoor\tb\n"),
    )
    assert labels(prepared("set", inputs=["text"], target="label", **TEXTS)) == ["a", "b"]


@pytest.mark.parametrize("pattern", ["news.de-fr.{split}.{side}", "{side}/{split}.txt", "{split}_{side}.txt"])
def test_parallel_files_are_read_line_by_line(pattern):
    sides = {"de": 'ja, "gut"\n\nnein\tdanke\n', "fr": "oui\r\n\r\nnon merci"}
    for side, content in sides.items():
        write("set/" + pattern.format(split="train", side=side), content)
    write(source := "set/" + pattern.format(split="test", side="de"), "doch\n")
    dataset = prepared("set", **TRANSLATION)
    assert texts(dataset) == ['ja, "gut"', "nein danke"] and texts(dataset, "target") == ["oui", "non merci"]
    assert counts(dataset) == (2, 0, 0)
    [(table, _)] = dataset.preprocessor.read(source)
    assert table["de"].to_pylist() == ["doch"]


def test_parallel_files_of_unequal_length_or_with_other_names_are_refused():
    write("set/a.de", "eins\nzwei\n"), write("set/a.fr", "un\n")
    assert "set/a.fr ends after 1 lines" in refusal("set", **TRANSLATION)
    assert "'data.inputs=[de]' data.target=fr" in refusal("set", **TRANSLATION | {"inputs": ["question"]})


def test_conversations_become_pairs_in_json_lines_and_in_arrow():
    turns = [
        ("system", "be brief"),
        ("user", "안녕"),
        ("assistant", "hello"),
        ("user", "bye"),
        ("assistant", "잘 가"),
        ("user", "hm"),
    ]
    write("chat.jsonl", json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in turns
    ]
    table = pa.table({"conversations": [shared]})
    with pa.ipc.new_file("chat.feather", table.schema) as writer:
        writer.write_table(table)
    for name in ("chat.jsonl", "chat.feather"):
        dataset = prepared(name, inputs=["question"], target="answer", target_kind="text", **TEXTS)
        assert texts(dataset) == ["안녕", "bye"] and texts(dataset, "target") == ["hello", "잘 가"]


def test_a_saved_data_set_has_its_splits_and_class_names_but_not_its_cache_files():
    for split, codes in {"train": [1, 0, 1], "test": [-1, -1]}.items():
        table = pa.table({"x": [1.5 * row for row in range(len(codes))], "mood": codes})
        for name in ("data-0.arrow", "cache-1f.arrow"):
            with pa.ipc.new_stream(str(write(f"set/{split}/{name}", b"")), table.schema) as writer:
                writer.write_table(table)
        write(f"set/{split}/state.json", '{"_data_files": [{"filename": "data-0.arrow"}]}')
        features = {"mood": {"_type": "ClassLabel", "names": ["슬픔", "기쁨"]}}
        write(f"set/{split}/dataset_info.json", json.dumps({"features": features}))
    dataset = prepared("set", target="mood", **ALL)
    assert counts(dataset) == (3, 0, 0) and dataset.preprocessor.classes == ["슬픔", "기쁨"]
    assert labels(dataset) == ["기쁨", "슬픔", "기쁨"] and raw_values(dataset) == pytest.approx(
        [0, 1.5, 3], abs=1e-6
    )
    named = dataset.preprocessor.encode({"x": [1, 2], "mood": ["기쁨", "0"]}, with_target=True)
    assert everything(named)["target"].tolist() == [1, 0]


@pytest.mark.parametrize("pattern", ["{kind}_{split}", "{split}_{word}", "{split}{KIND}"])
def test_arrays_are_paired_by_their_names_in_a_folder_and_in_an_npz_file(pattern):
    arrays = {}
    for split, rows in {"train": 6, "val": 4, "test": 2}.items():
        for kind, word, values in (
            ("x", "images", np.arange(rows * 4).reshape(-1, 2, 2)),
            ("y", "labels", np.arange(rows) % 2),
        ):
            arrays[name := pattern.format(kind=kind, KIND=kind.upper(), word=word, split=split)] = values
            np.save(write(f"set/{name}.npy", b""), values)
    np.savez("set.npz", **arrays)
    for dataset in (prepared("set"), prepared("set.npz")):
        assert counts(dataset) == (6, 4, 2) and shades(dataset, "validation") == [0, 4, 8, 12]
        assert labels(dataset) == list("010101")


def test_arrays_of_unequal_length_are_refused():
    np.save(write("set/features.npy", b""), np.ones((3, 2))), np.save("set/targets.npy", np.arange(4))
    assert "has 3 rows, and set/targets.npy has 4" in refusal("set")


def test_a_git_lfs_pointer_is_called_one_as_a_table_and_as_an_image():
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    shade("set/a/1.png"), shade("set/b/1.png"), write("set/b/2.jpg", pointer)
    assert "Git LFS pointer" in refusal("set") and "Git LFS pointer" in refusal(
        write("a.csv.gz", pointer), target="y"
    )
