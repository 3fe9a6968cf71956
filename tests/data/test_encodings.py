"""Text is read in the encoding that `data.encoding` names, or else in the one that is found."""

from pathlib import Path

import pytest

from orchestrator.config.data import DataSettings
from orchestrator.data.prepare import prepare
from orchestrator.errors import UserError

LABELS = ["합격", "불합격"]


def table(labels, rows=30):
    return "size,label\n" + "".join(f"{row}.5,{labels[row % len(labels)]}\n" for row in range(rows))


def prepared(content, **settings):
    Path("rows.csv").write_bytes(content)
    return prepare(DataSettings(path="rows.csv", target="label", **settings), describe=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp949"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_file_is_read_in_its_encoding_and_only_a_guess_is_shown(encoding, is_named):
    dataset = prepared(table(LABELS).encode(encoding), encoding=encoding if is_named else None)
    assert set(dataset.preprocessor.classes) == set(LABELS)
    assert dataset.preprocessor.inputs == ["size"]
    is_shown = any("is read as cp949" in warning for warning in dataset.warnings())
    assert is_shown == (encoding == "cp949" and not is_named)


def test_the_named_encoding_holds_for_bytes_that_are_also_utf8():
    dataset = prepared(table(["Ã©", "Ã¨"]).encode("cp1252"), encoding="cp1252", fold_case=False)
    assert set(dataset.preprocessor.classes) == {"Ã©", "Ã¨"}


def test_utf8_with_a_broken_byte_is_not_taken_for_another_script():
    content = table(["배송이 빨라요", "포장이 좋아요"]).encode() + b"7.5,\xff\n"
    with pytest.raises(UserError, match=r"set data\.encoding"):
        prepared(content)
    assert prepared(content, encoding="utf-8", on_bad_row="skip").report.set_aside == 1


@pytest.mark.parametrize("encoding", ["cp949", "utf-8", "utf-16"])
def test_a_run_with_a_named_encoding_predicts_from_such_files_and_from_unicode(encoding):
    preprocessor = prepared(table(LABELS).encode("cp949"), encoding="cp949").preprocessor
    Path("new.csv").write_bytes("size,note\n1,솔\n".encode(encoding))
    [(rows, _)] = preprocessor.read("new.csv")
    assert rows["note"].to_pylist() == ["솔"]
