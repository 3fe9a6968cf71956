"""Each training row must be traced to its true line. Its column `line` says which that is."""

import sys
from pathlib import Path

import pytest

from orchestrator.config.compose import compose
from orchestrator.data.origins import column_at, find_origins
from orchestrator.data.prepare import prepare

STEPS = """
import pyarrow as pa
import pyarrow.compute as pc

def even_and_reversed(batch):
    kept = batch.filter(pc.equal(pc.bit_wise_and(batch["line"], 1), 0))
    return kept.sort_by([("line", "descending")])

def rows():
    return pa.table({"line": range(1, 41), "part": [0] * 40, "label": ["a", "b"] * 20})
"""


def write_table(path, part=0, above="", label=lambda row: "abc"[row % 3], note=lambda row: "메모"):
    text = f"{above}line,part,note,label\n"
    for row in range(40):
        text += f"{text.count(chr(10)) + 1},{part},{note(row)},{label(row)}\n"
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def prepared(*overrides):
    words = ["+experiment=table", "data.target=label", "data.inputs=[line,part]", "data.cache_dir=cache"]
    settings = compose([*words, "data.kinds=[line:number,part:number]", *overrides]).data
    return prepare(settings, workers=1, describe=False), settings


def assert_true_lines(files, *overrides):
    dataset, settings = prepared(*overrides)
    train, (lines, parts) = dataset.splits["train"], dataset.preprocessor.columns
    origins = find_origins(dataset, settings, range(len(train)), lambda: True)
    assert len(origins) > 10
    for row, origin in origins.items():
        line, part = train.take([row])["numbers"][0]
        line, part = (
            round(line * lines.scale[0] + lines.mean[0]),
            round(part * parts.scale[0] + parts.mean[0]),
        )
        assert origin.record == {"file": files[part], "line": line}
        assert origin.cells["line"] == str(line)


@pytest.mark.parametrize("more", [[], ["data.limit=20"], ["data.folds=3", "data.fold=1"]])
def test_lines_are_true_after_titles_quoted_breaks_skipped_rows_and_splitting(workdir, more):
    def note(row):
        return '"two\nlines"' if row % 5 == 0 else "one,too many" if row == 8 else "메모"

    write_table("t.csv", 0, "대출 현황\n\n", lambda row: "" if row in (3, 21) else "ab"[row % 2], note)
    assert_true_lines(["t.csv"], "data.path=t.csv", "data.on_bad_row=skip", *more)


def test_lines_are_true_in_several_files_beside_a_validation_file(workdir):
    files = ["parts/a.csv", "parts/b.csv", "held.csv"]
    for part, file in enumerate(files):
        write_table(file, part)
    assert_true_lines(files, "data.path=parts", "data.validation_path=held.csv")


def test_lines_are_true_through_a_step_that_drops_and_sorts_rows_and_in_a_functions_rows(workdir):
    Path("origin_steps.py").write_text(STEPS)
    write_table("t.csv")
    try:
        assert_true_lines(["t.csv"], "data.path=t.csv", "data.transform=origin_steps.even_and_reversed")
        assert_true_lines(["origin_steps.rows"], "data.source=origin_steps.rows")
    finally:
        sys.modules.pop("origin_steps", None)


def test_equal_rows_are_told_apart(workdir):
    Path("t.csv").write_text("line,part,label\n1,1,\n" + "1,1,a\n2,2,b\n" * 10)
    dataset, settings = prepared("data.path=t.csv", "data.on_bad_row=skip", "data.validation_fraction=0")
    origins = find_origins(dataset, settings, range(20), lambda: True)
    assert [origin.record["line"] for origin in origins.values()] == list(range(3, 23))
    assert [column_at(dataset.preprocessor, *cell) for cell in [("numbers", 1), ("target", None)]] == [
        "part",
        "label",
    ]


@pytest.mark.parametrize("mishap", ["changed", "gone", "no time"])
def test_a_row_that_cannot_be_found_again_gets_no_line(workdir, mishap):
    write_table("t.csv")
    dataset, settings = prepared("data.path=t.csv")
    if mishap == "changed":
        write_table("t.csv", part=7)
    elif mishap == "gone":
        Path("t.csv").unlink()
    origins = find_origins(dataset, settings, [5], lambda: mishap != "no time")
    assert origins[5].record == {"file": None, "line": None, "index": 5}
