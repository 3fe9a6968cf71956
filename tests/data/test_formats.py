"""Formats beyond plain CSV, and encodings."""

import io
import json
import tarfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.read.formats import data_file, json_document
from orchestrator.data.read.tables import pieces
from tests.data.preparing import (
    contents,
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

ALL = {"target": "tree", "validation_fraction": 0}
HEADER = ["height", "soil", "tree"]
ROWS = [[2.5, "wet clay", "elm"], [7.25, "sand", "oak"], [4.0, "wet clay", "oak"], [1.5, "sand", "elm"]]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
RECORDS = FRAME.to_dict("records")


def joined(separator, rows=(HEADER, *ROWS)):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def quoted(rows):
    return [[f'"{cell}"' if isinstance(cell, str) else cell for cell in row] for row in rows]


ARFF = """% Trees
@RELATION 'some trees'

@ATTRIBUTE height REAL
@attribute 'soil' {sand, 'wet clay'}
@attribute tree{elm,oak}
@DATA
2.5, 'wet clay', elm
% a remark, with a comma
7.25,sand,"oak"
{0 4.0, 1 'wet clay', 2 oak}
{0 1.5}
"""
FORMS = {
    "aligned": ("  " + joined("  \t ", quoted([HEADER, *ROWS])).replace("\n", " \n "), {}),
    "spaces and no header": (joined(" ", quoted(ROWS)), {"columns": HEADER}),
    "colons": (joined("::"), {}),
    "a long separator": (joined(" +$+ "), {"delimiter": " +$+ "}),
    "a wide comma": (joined("，"), {"delimiter": "，"}),
    "comments": ("# 2 sites; 4 trees\n#height;soil;tree\n" + joined(";") + "# end;of;file\n", {}),
    "comments and no header": (
        "% height, soil, tree\n|made by hand\n" + joined(",", ROWS),
        {"columns": HEADER},
    ),
    "a header in a comment": ("# a log\n# " + joined(","), {}),
    "a comment at the end": (joined("\t") + "# 4 rows\n", {}),
    "a comment mark": (joined(",") + "!1,sand,ash\n", {"comment": "!"}),
    "row names": (joined(" ", quoted([HEADER, *([f"tree {at}", *row] for at, row in enumerate(ROWS))])), {}),
    "wrapped": (json.dumps({"about": [{"by": "us"}], "result": {"rows": RECORDS}}, indent=1), {}),
    "wrapped, a row a line": ('{"rows": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}", {}),
    "objects over several lines": ("\n".join(json.dumps(record, indent=1) for record in RECORDS), {}),
    "lists by column": (json.dumps(FRAME.to_dict("list")), {}),
    "values": (FRAME.to_json(orient="values"), {"columns": HEADER}),
    **{orient: (FRAME.to_json(orient=orient), {}) for orient in ("columns", "index", "split")},
    "table": (FRAME.to_json(orient="table", index=False), {}),
    "arff": (ARFF, {}),
    **{codec: (pa.compress(joined(",").encode(), codec, asbytes=True), {}) for codec in ("zstd", "lz4")},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_store_of_a_clean_file(form, monkeypatch):
    clean = contents(prepared(write("clean.csv", joined(",")), **ALL))
    monkeypatch.setattr(json_document, "_STRETCH_ROWS", 3)
    content, settings = FORMS[form]
    assert contents(prepared(write("trees.dat", content), **settings, **ALL)) == clean


def test_text_that_starts_with_a_hash_is_no_comment():
    path = write("a.csv", "# of posts,tree\n#1 fan,elm\n# heading,oak\n#fff,elm\n")
    assert texts(prepared(path, input_kind="text", **ALL)) == ["#1 fan", "# heading", "#fff"]
    path = write("b.csv", '# a log\nx,tree\n"# heading",oak\n# gone,oak\nplain,elm\n')
    assert texts(prepared(path, input_kind="text", **ALL)) == ["# heading", "plain"]
    assert len(texts(prepared(path, input_kind="text", comment="none", **ALL))) == 3


@pytest.mark.parametrize(
    ("rows", "target"), [(ROWS, "elm"), ([["good film", 1], ["bad", 0], ["fine", 1]], "1")]
)
def test_a_first_row_of_data_is_not_taken_for_the_header(rows, target):
    assert "has no header" in refusal(write("a.csv", csv_text(rows)), target=target)


@pytest.mark.parametrize("header", [[0, 1, 2], [2019, 2020, 2021], ["name", 1990, 2000]])
def test_numbers_may_be_a_header(header):
    path = write("a.csv", csv_text([header, [5, 1, 2], [6, 0, 3]]))
    assert counts(prepared(path, target=str(header[2]), validation_fraction=0)) == (2, 0, 0)


def test_a_json_document_is_streamed_and_may_hold_splits_and_nan(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 7)
    monkeypatch.setattr(pieces, "CHUNK_ROWS", 3)
    odd = {"height": float("nan"), "soil": 'say "NaN" -Infinity \\', "tree": "NaN"}
    dataset = prepared(write("a.json", json.dumps({"학습": [*RECORDS, odd], "test": RECORDS[:1]})), **ALL)
    assert counts(dataset) == (5, 0, 1) and labels(dataset)[-1] == "NaN"
    assert (
        odd["soil"] in dataset.preprocessor.columns[1].values
        and dataset.preprocessor.columns[0].marks_missing
    )


def test_one_json_object_with_lists_in_it_is_one_row_to_predict_for():
    preprocessor = prepared(write("a.csv", joined(",")), **ALL).preprocessor
    [(table, _)] = preprocessor.read(
        write("b.json", json.dumps(RECORDS[0] | {"seen": [{"by": 1}, {"by": 2}]}))
    )
    assert len(table) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"rows": RECORDS})[:-9], "is not JSON that holds a table"),
        (json.dumps({"old": RECORDS, "new": RECORDS}), "several lists of rows: old, new"),
        ('{"height": {"0": 1, "1": 2}, "tree": {"1": "a", "0": "b"}}', "the same rows in the same order"),
        ('{"rows": ' + "[" * 100_000, "nested deeper than the limit"),
        ("// a note\n" + "\n".join(map(json.dumps, RECORDS)), "line 1: it is not a JSON object"),
        ("[[1, 2], [3, 4]]", "data.columns"),
        (ARFF + "1.0,sand\n", "line 13: expected 3 fields, found 2"),
        (ARFF + "{7 1}\n", "line 13: expected 3 fields"),
        (ARFF.replace("REAL", "relational"), "line 4: this is no flat ARFF attribute"),
        ("1 1:2\n0 2:1\n1 3:1\n0 2:x\n", "line 4: it is no LibSVM row"),
        ("1 1:2\n0 99999999:1\n", "the limit is 20,000"),
        (pa.compress(joined(",").encode() * 9, "zstd", asbytes=True)[:-9], "damaged or cut short"),
        (b"\xff\xff\xff\xff\x10\0\0\0 and no more", "damaged Arrow"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_file_is_refused_with_the_cause(content, message):
    assert message in refusal(write("a.dat", content), **ALL)


def test_a_tar_archive_may_be_compressed_with_zstd():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.add(numbers_csv("train.csv", 6)), tar.add(numbers_csv("dev.csv", 4))
    assert counts(
        prepared(write("a.tzst", pa.compress(packed.getvalue(), "zstd", asbytes=True)), target="y")
    ) == (6, 4, 0)


def test_libsvm_rows_keep_each_feature_in_its_place_whatever_the_files_width():
    dataset = prepared(
        write("a.txt", "# made up\n+1 qid:3 1:2 3:4 # first\n-1\n\n-1 2:6\n"), validation_fraction=0
    )
    column = dataset.preprocessor.columns[0]

    def vectors(rows):
        return (everything(rows)["numbers"] * column.scale + column.mean).round(4).tolist()

    assert vectors(dataset.splits["train"]) == [[0, 2, 0, 4], [0, 0, 0, 0], [0, 0, 6, 0]]
    assert labels(dataset) == ["1", "-1", "-1"]
    for content in ("0 1:1\n", "0 1:1 9:5\n"):
        [(_, rows)] = dataset.preprocessor.read(write("b.txt", content))
        assert vectors(rows) == [[0, 1, 0, 0]]


def test_nested_fields_have_dotted_names_in_every_format():
    records = [{"site": {"at": {"height": row[0]}, "soil": row[1]}, "is": {"tree": row[2]}} for row in ROWS]
    table = pa.Table.from_pylist(records)
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write_table(table)
    write("a.json", json.dumps(records))
    for name in ("a.parquet", "a.arrow", "a.json"):
        dataset = prepared(name, target="is.tree", validation_fraction=0)
        assert dataset.preprocessor.kinds == {"site.at.height": "number", "site.soil": "category"}
        assert raw_values(dataset) == pytest.approx([row[0] for row in ROWS])
    assert (
        everything(dataset.preprocessor.encode(records))["numbers"].tolist()
        == contents(dataset)["train"]["numbers"]
    )


def test_class_names_in_parquet_keep_their_order_and_minus_one_is_no_label():
    features = {"tree": {"_type": "ClassLabel", "names": ["2", "1", "ash"]}}
    table = pa.table(
        {"x": [1.5, 2.5, 0.5, 9.5], "tree": [1, 0, -1, 2]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, "a.parquet")
    assert "row 3: the target tree is missing" in refusal("a.parquet", **ALL)
    dataset = prepared("a.parquet", on_bad_row="skip", **ALL)
    assert dataset.preprocessor.classes == ["2", "1", "ash"] and contents(dataset)["train"]["target"] == [
        1,
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("합격 불합격", "cp949"),
        ("남 여", "cp949"),
        ("はい いいえ", "cp932"),
        ("привет мир", "cp1251"),
        ("çok kötü değil", "cp1254"),
    ],
)
def test_a_guessed_encoding_is_right_for_a_few_repeated_words_and_is_shown(words, encoding):
    words = words.split()
    rows = [(row / 7, words[row % len(words)]) for row in range(60)]
    dataset = prepared(write("a.csv", csv_text([("x", "tree"), *rows]), encoding), **ALL)
    assert set(dataset.preprocessor.classes) == set(words)
    assert "is not UTF-8" in dataset.warnings()[0] and " ".join(words) in dataset.warnings()[0]


@pytest.mark.parametrize("odd", ["\ufffd", "\x1b$B", "+AGE-", "\0" * 9])
def test_valid_utf8_is_never_refused_or_guessed_at(odd):
    dataset = prepared(write("a.csv", f"x,tree\nthis {odd},elm\nthat,oak\n"), **ALL)
    assert counts(dataset) == (2, 0, 0) and not dataset.preprocessor.reading.guesses


def test_a_run_keeps_its_guess_for_a_file_that_is_too_short_to_tell():
    first = prepared(write("a.csv", "x,tree\n1,참나무\n2,느릅나무\n", "cp949"), **ALL).preprocessor
    assert prepared("a.csv", preprocessor=first, cache_dir="other", **ALL).preprocessor == first
    [(table, _)] = first.read(write("b.csv", "x,note\n1,솔\n", "cp949"))
    assert table["note"].to_pylist() == ["솔"]
