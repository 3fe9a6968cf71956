"""Tables as people save them: what is read, and what is refused."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.read.formats import data_file, parquet
from orchestrator.data.read.formats.data_file import DataFile
from orchestrator.data.read.tables.names import MOST_COLUMNS
from orchestrator.data.read.tables.pieces import MOST_FIELD_BYTES
from tests.data.preparing import (
    counts,
    csv_text,
    labels,
    numbers_csv,
    prepared,
    raw_values,
    refusal,
    texts,
    write,
)

ALL = {"target": "y", "validation_fraction": 0}
TEXT = {**ALL, "inputs": ["x"], "input_kind": "text"}


def test_two_stray_quotes_in_a_tsv_do_not_join_the_rows_between_them():
    path = write("a.tsv", 'x\ty\n"opens\ta\nplain\tb\ncloses"\ta\n')
    assert texts(prepared(path, **TEXT)) == ['"opens', "plain", 'closes"']


def test_quoted_settles_a_tsv_whose_quotes_could_be_either():
    path = write("a.tsv", 'x\ty\n"whole"\ta\nplain\tb\n')
    assert texts(prepared(path, **TEXT)) == ["whole", "plain"]
    assert texts(prepared(path, quoted=False, **TEXT)) == ['"whole"', "plain"]


def test_a_quote_that_is_never_closed_loses_no_row():
    path = write("a.csv", 'x,y\n"open,a\n"Hi" he said,b\n5" nail,a\n"a, b" , b\n')
    assert texts(prepared(path, **TEXT)) == ['"open', '"Hi" he said', '5" nail', "a, b"]


def test_a_malformed_row_is_named_by_its_line_below_titles_and_quoted_breaks():
    path = write("a.csv", 'Title\n\nx,y\n"two\nlines",a\n\none,too,many\n')
    assert "a.csv, line 7: expected 2 fields, found 3." in refusal(path, **TEXT)


def test_skipped_rows_are_counted_and_written_aside():
    path = write(
        "a.csv",
        b"x,y\n1,a\n2\n3,\n4,b\nx,y\n\xec\x95\x88\xeb\x85\x95\xec\x95\x88\xec\x95\x88\xec\x95\x88,a\n\xff,b\n",
    )
    summary = prepared(path, on_bad_row="skip", encoding="utf-8", **ALL).summary()
    with open(summary["set_aside_file"], encoding="utf-8") as file:
        aside = {row["place"]: row["reason"] for row in map(json.loads, file)}
    assert aside == {
        "a.csv, line 3": "expected 2 fields, found 1",
        "a.csv, line 4": "the target y is missing",
        "a.csv, line 6": "the header is repeated here",
        "a.csv, line 8": "it holds bytes that the file's encoding does not allow",
    }
    assert (summary["rows_read"], summary["rows"]["train"], summary["set_aside"]) == (7, 3, 4)


def test_a_missing_target_is_named_by_its_row_in_every_format():
    pq.write_table(pa.table({"x": [1, 2, 3], "y": ["a", "b", None]}), "a.parquet")
    book = openpyxl.Workbook()
    book.active["B3"], book.active["C3"], book.active["B4"] = "x", "y", 1
    book.save("a.xlsx")
    write("a.jsonl", '{"x": 1, "y": "a"}\n\n{"x": 2}\n')
    for name, place in {"a.parquet": "row 3", "a.xlsx": "row 4", "a.jsonl": "line 3"}.items():
        assert f"{name}, {place}: the target y is missing" in refusal(name, inputs=["x"], **ALL)


@pytest.mark.parametrize("title", ["Total", "GRAND TOTAL:", "합계", "합 계", "계", "총계(명)", "[소계]"])
def test_a_row_of_totals_is_named_and_kept(title, monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 60)
    rows = "".join(f"{index},{'서울' if index % 2 else '부산'},1\n" for index in range(20))
    path = write("a.csv", f"x,city,y\n{rows},{title},20\n")
    dataset = prepared(path, inputs=["x"], target_kind="number", **ALL)
    [warning] = dataset.warnings()
    assert "1 row looks like a total" in warning and warning.endswith(f"a.csv, line 22: {title!r}")
    assert counts(dataset) == (21, 0, 0)


def test_totals_are_named_above_the_data_above_a_footnote_and_in_prediction(capsys):
    book = openpyxl.Workbook()
    for row in [("city", "y"), ("전체", 28), *((f"구 {index}", index) for index in range(8))]:
        book.active.append(row)
    book.save("a.xlsx")
    dataset = prepared("a.xlsx", target_kind="number", **ALL)
    assert "a.xlsx, row 2: '전체'" in capsys.readouterr().err
    [(table, _)] = dataset.preprocessor.read(write("b.csv", "city,y\n구 1,1\nSum,1\nSource: census,\n"))
    assert len(table) == 3 and "b.csv, line 3: 'Sum'" in capsys.readouterr().err


@pytest.mark.parametrize("rows", ["Average,1\nGood,2\nAverage,3", "Up,1\nTotal Recall,2", "Up,a\n합계,b"])
def test_a_category_or_a_phrase_is_not_taken_for_totals(rows):
    assert prepared(write("a.csv", f"x,y\n{rows}\n"), **ALL).warnings() == []


def test_a_file_without_a_header_takes_its_names_from_columns():
    path = write("a.csv", "1,a\n2,b\n3,a\n")
    assert "data.columns" in refusal(path, **ALL)
    assert raw_values(prepared(path, columns=["x", "y"], **ALL)) == pytest.approx([1, 2, 3])


def test_a_table_of_one_column_keeps_its_commas():
    path = write("a.txt", "x\nwell, yes\nno, not really\n")
    dataset = prepared(path, inputs=["x"], input_kind="text", target_kind="none", validation_fraction=0)
    assert texts(dataset) == ["well, yes", "no, not really"]


def test_delimiter_and_encoding_name_what_cannot_be_told():
    path = write("a.csv", "x~y\nпривет большой мир~a\nкак твои дела~b\n", "cp1251")
    assert "is read as cp1251" in prepared(path, delimiter="~", **TEXT).warnings()[0]
    assert texts(prepared(path, encoding="cp1251", delimiter="~", **TEXT))[0] == "привет большой мир"
    assert "Correct data.encoding" in refusal(path, encoding="utf-16", **TEXT)


def test_korean_that_starts_late_in_a_file_is_still_recognised(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 64)
    path = write("a.csv", "x,y\n" + "plain,a\n" * 100 + "안녕하세요,b\n", "cp949")
    assert texts(prepared(path, **TEXT))[-1] == "안녕하세요"


def test_the_sheet_with_the_columns_is_read_unless_one_is_named():
    book = openpyxl.Workbook()
    book.active.append(["About", "this workbook"])
    for name, rows in {"early": 2, "late": 3}.items():
        sheet = book.create_sheet(name)
        for row in [("x", "y"), *((index, "ab"[index % 2]) for index in range(rows))]:
            sheet.append(row)
    book.save("a.xlsx")
    first = prepared("a.xlsx", **ALL)
    assert counts(first) == (2, 0, 0) and "the sheet early" in first.report.remarks[0]
    assert counts(prepared("a.xlsx", sheet="late", **ALL)) == (3, 0, 0)


def test_json_may_change_type_nest_and_leave_keys_out():
    lines = ['{"x": 1, "y": "2024-01-01"}', '{"x": "2.5", "y": "b", "more": {"z": 1}}', '{"y": 3, "x": 4}']
    dataset = prepared(write("a.jsonl", "\n".join(lines)), **ALL)
    assert raw_values(dataset) == pytest.approx([1, 2.5, 4])
    assert labels(dataset) == ["2024-01-01", "b", "3"]
    assert dataset.preprocessor.inputs == ["x", "more.z"]


def test_files_named_for_a_split_are_never_merged():
    for name, rows in {"ko_train-1.csv": 10, "ko_train-2.csv": 10, "dev.csv": 4, "test/part.csv": 6}.items():
        numbers_csv(f"data/{name}", rows)
    write("data/.DS_Store", b"\0\0\0\1Bud1")
    write("data/sample_submission.csv", "id\n1\n")
    dataset = prepared("data", target="y")
    assert counts(dataset) == (20, 4, 6)
    assert "sample_submission.csv" in dataset.report.remarks[0]
    assert counts(prepared("data/*train*", **ALL)) == (20, 0, 0)
    assert counts(prepared("data/dev.csv", **ALL)) == (4, 0, 0)


def test_validation_path_and_test_path_replace_the_folders_own():
    for name, rows in {"data/train": 10, "data/dev-1": 4, "data/dev-2": 4, "other": 7}.items():
        numbers_csv(f"{name}.csv", rows)
    dataset = prepared("data", target="y", validation_path="other.csv", test_path="other.csv")
    assert counts(dataset) == (10, 7, 7)
    [remark] = dataset.report.remarks
    assert remark.startswith("data.validation_path replaces")


def test_a_glob_works_in_a_folder_with_brackets_in_its_name():
    for name in ("a.csv", "b.csv", "c.txt"):
        numbers_csv(f"[2024] 자료/{name}", 10)
    assert counts(prepared("[2024] 자료/*.csv", **ALL)) == (20, 0, 0)
    assert counts(prepared("[2024] 자료/[bc].*", **ALL)) == (20, 0, 0)


def test_partition_folders_become_columns():
    for year in (2023, 2024):
        write(f"data/year={year}/_SUCCESS", "")
        pq.write_table(pa.table({"x": [1.0, 2.0]}), f"data/year={year}/part.parquet")
    assert labels(prepared("data", target="year", validation_fraction=0)) == ["2023", "2023", "2024", "2024"]


def test_an_archive_is_read_as_a_folder_and_stays_inside_it(tmp_path):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(numbers_csv("train.csv", 10), "set/train.csv")
        archive.write(numbers_csv("test.csv", 4), "set/test.csv")
    assert counts(prepared("a.zip", **ALL)) == (10, 0, 4)
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.writestr("../../../../../../out.csv", "x,y\n1,a\n")
    assert "leads out of the archive" in refusal("b.zip", **ALL)
    assert not list(tmp_path.rglob("out.csv"))


def tar_of_two_tables():
    """The second member's header is at byte 1024, and its rows are at 1536."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        tar.add(numbers_csv("1.csv", 10))
        tar.add(numbers_csv("2.csv", 10, start=100))
    return content.getvalue()


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, lzma.compress, lambda data: bz2.compress(data, 1)]
)
def test_a_table_and_a_tar_archive_may_be_compressed(compress):
    assert counts(prepared(write("a.dat", compress(numbers_csv().read_bytes())), **ALL)) == (40, 0, 0)
    assert counts(prepared(write("b.dat", compress(tar_of_two_tables())), **ALL)) == (20, 0, 0)


def test_a_damaged_tar_archive_is_never_read_in_part_or_with_other_values():
    whole = tar_of_two_tables()
    for damaged in (
        whole[:1100],
        whole.replace(b"2.csv", b"3.csv"),
        gzip.compress(whole, compresslevel=0).replace(b"150.0", b"950.0"),
        lzma.compress(whole)[:-30] + bytes(30),
        bz2.compress(whole)[:-30] + bytes(30),
    ):
        assert "damaged or cut short" in refusal(write("a.dat", damaged), **ALL)


def test_long_repeated_text_in_parquet_is_read_in_chunks_of_bounded_size():
    pq.write_table(pa.table({"x": ["word " * 20_000] * 1000}), path := write("a.parquet", ""))
    [(_, [piece])] = parquet.read(DataFile(path, "a.parquet"))
    sizes = [chunk.table.get_total_buffer_size() for chunk in piece.chunks()]
    assert sum(sizes) > 100e6 and max(sizes) < 40e6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,y\n", "has no rows"),
        (b"x,why\n1,2\n", "has no column y"),
        (b"x,y,y\n1,2,3\n", "two columns named y"),
        (gzip.compress(b"x,y\n" + b"1,a\n" * 1000)[:-20], "damaged or cut short"),
        (bz2.compress(b"x,y\n1,a\n")[:12] + bytes(40), "damaged or cut short"),
        (b"PAR1 and nothing more", "damaged Parquet"),
        (b"PK\x03\x04 and nothing more", "cannot be unpacked"),
        (b"<!DOCTYPE html><p>Sign in</p>", "web page"),
        (bytes(range(256)) * 9 + bytes(500), "not in a format"),
        (b'{"x": 1, "y": "a"}\n{"x": 2, "y"\n', "line 2: it is not a JSON object"),
        (
            b"x,y\n1,a\n" + b"w" * (MOST_FIELD_BYTES + 9_000_000),
            "line 3: the line is longer than the limit",
        ),
        (b"y" + b",c" * MOST_COLUMNS + b"\n", "the limit is 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, message):
    assert message in refusal(write("a.dat", content), **ALL)


def test_a_path_that_does_not_exist_names_the_nearest():
    numbers_csv("reviews.csv")
    assert "Did you mean reviews.csv?" in refusal("review.csv", **ALL)


def test_a_mistyped_path_is_refused_and_never_taken_for_the_working_folder():
    path = numbers_csv()
    assert "path is empty" in refusal("", **ALL)
    assert "path is empty" in refusal(path, test_path="", **ALL)
    assert "no file or folder ~tables/a.csv" in refusal("~tables/a.csv", **ALL)
    assert "no file data.tokenizer=~tables" in refusal(path, tokenizer="~tables/a.model", **ALL)
    assert "가" * 300 in refusal("가" * 300, **ALL)


@pytest.mark.parametrize(("unit", "is_named"), [(" mm", True), ("개월", True), (" of them were late", False)])
def test_a_column_of_numbers_with_a_unit_is_named(unit, is_named):
    rows = [(f"{row % 40}.5{unit}", row, "ab"[row % 2]) for row in range(100)]
    dataset = prepared(write("a.csv", csv_text([("size", "x", "y"), *rows])), target="y")
    named = [warning for warning in dataset.warnings() if "take the unit off" in warning]
    assert [f"line 2: size is '0.5{unit}'" in warning for warning in named] == [True] * is_named
