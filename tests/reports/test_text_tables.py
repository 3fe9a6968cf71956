import pytest
from rich.cells import cell_len

from orchestrator.reports.tables import TableColumn, fold, text_table


def test_markup_and_emoji_codes_stay_text():
    column = TableColumn("[red]name", ["[/bold] :smile:", "a\\[b]\tc"])
    assert text_table([column], 80).splitlines() == ["[red]name", "[/bold] :smile:", "a\\[b] c"]


def test_korean_cells_keep_the_columns_aligned():
    columns = [TableColumn("name", ["서울 날씨", "x"]), TableColumn("score", ["1", "0.25"], numeric=True)]
    assert text_table(columns, 80).splitlines() == [
        "name       score",
        "서울 날씨      1",
        "x           0.25",
    ]


@pytest.mark.parametrize("width", [5, 30, 41])
def test_no_cell_is_cut_however_narrow_the_terminal(width):
    columns = [
        TableColumn("id", ["0123456789abcdef"]),
        TableColumn("name", ["한" * 30], folds=True),
        TableColumn("", [""]),
        TableColumn("metric", ["z" * 25], folds=True),
        TableColumn("score", ["0.987654"], numeric=True),
    ]
    table = text_table(columns, width)
    assert "0123456789abcdef" in table and "0.987654" in table
    assert (table.count("한"), table.count("z")) == (30, 25)


def test_a_sentence_folds_by_terminal_cells():
    lines = fold("학습률 " * 10 + "[end]", 20)
    assert max(map(cell_len, lines)) <= 20
    assert " ".join(lines) == "학습률 " * 10 + "[end]"


def test_a_row_is_one_line_in_a_pipe(cli, add_run, monkeypatch):
    monkeypatch.delenv("COLUMNS")
    name = "a long name " * 12 + "ends here"
    add_run(name)
    _heading, row = cli("runs").stdout.splitlines()
    assert name in row
