import csv
import io
import json
import subprocess
import sys

import pytest
from rich.cells import cell_len

from orchestrator.store.tracking import tags


def names(result):
    assert result.returncode == 0, result.stderr
    return [run["name"] for run in json.loads(result.stdout)]


def test_runs_are_listed_newest_first_with_their_score_and_status(cli, add_run):
    add_run("old")
    run_id = add_run("new", (0.25, 0.75), status="KILLED")

    new, old = json.loads(cli("runs", "--json").stdout)
    assert (new["id"], new["status"], new["best"], old["name"]) == (run_id, "KILLED", 0.75, "old")
    assert (new["params"]["seed"], new["metrics"]["val/accuracy"]) == ("0", 0.75)
    row = cli("runs").stdout.splitlines()[1].split()
    assert row[:6] == [run_id[:8], "new", "killed", "0.7500", "accuracy", "1k"]


def test_the_plain_table_folds_trials_into_their_sweep(cli, sweep):
    assert len(cli("runs").stdout.splitlines()) == 2
    assert cli("runs", "--trials").stdout.count("finished") == 5
    assert [run["parent"] for run in json.loads(cli("runs", "--json").stdout)] == [sweep] * 4 + [None]


def test_filters_take_facts_settings_and_metrics(cli, add_run):
    add_run("small", (0.6,), params={"optimizer.learning_rate": 0.001, "data.inputs": '["질문", "b"]'})
    add_run("big[1]", (0.9,), params={"optimizer.learning_rate": 0.1}, more_tags={tags.PRUNED: "true"})
    add_run("broken", (), params={"optimizer.learning_rate": 10, "data.inputs": None}, status="FAILED")
    expected = {
        "status=failed": ["broken"],
        "status=pruned": ["big[1]"],
        "status!=FINISHED": ["broken"],
        "name=b*": ["broken", "big[1]"],
        "name=big[1]": ["big[1]"],
        "optimizer.learning_rate=1e-3": ["small"],
        "score>=0.9": ["big[1]"],
        "val/accuracy<0.9": ["small"],
        "data.inputs=[질문,b]": ["small"],
        "data.inputs!=null": ["small"],
        "started>2020-01-01": ["broken", "big[1]", "small"],
        "started=2024-10-04": ["broken", "big[1]", "small"],
        "started>2024-10-04 01:30": ["broken"],
    }

    assert {text: names(cli("runs", "--json", text)) for text in expected} == expected
    assert names(cli("runs", "--json", "name=b*", "experiment=digits", "score>0")) == ["big[1]"]


def test_sorting_by_score_puts_the_best_first_whichever_way_is_better(cli, add_run):
    lower_is_better = {tags.MAIN_METRIC: "val/rmse", tags.DIRECTION: "minimize"}
    add_run("rmse 2", (2,), more_tags=lower_is_better)
    add_run("accuracy 0.9", (0.9,))
    add_run("none", ())
    add_run("accuracy 0.6", (0.6,))
    add_run("rmse 3", (3,), more_tags=lower_is_better)

    by_score = names(cli("runs", "--json", "--sort", "score"))
    assert by_score == ["accuracy 0.9", "accuracy 0.6", "rmse 2", "rmse 3", "none"]
    assert names(cli("runs", "--json", "--sort", "name", "--reverse", "--limit", 2)) == ["rmse 3", "rmse 2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.learning_rat=1"], "Did you mean optimizer.learning_rate?"),
        (["--sort", "scor"], "Did you mean score?"),
        (["finished"], "is not a filter"),
        (["score>high"], "compares numbers"),
        (["started>yesterday"], "started>2026-01-31"),
        (["started>2026-1-5"], "started>2026-01-31"),
        (["age<3"], "started>2026-01-31"),
        (["--json", "--csv"], "choose one"),
    ],
)
def test_a_mistaken_filter_is_refused_rather_than_matching_nothing(cli, add_run, arguments, message):
    add_run("one")
    result = cli("runs", *arguments)

    assert result.returncode == 2
    assert message in result.stderr


def test_long_korean_names_fit_80_columns_whole_and_cannot_steer_the_terminal(cli, add_run):
    add_run("[bold]\x1b[2J" + "한국어" * 30, more_tags={tags.MAIN_METRIC: "val/sparse_categorical_accuracy"})
    add_run(
        "other",
        params={f"model.setting_{index}": "값" * 20 for index in range(6)},
        more_tags={tags.DEVICE: "G" * 60},
    )
    ids = [run["id"] for run in json.loads(cli("runs", "--json").stdout)]

    for result in (cli("runs"), cli("compare", *ids)):
        assert max(map(cell_len, (result.stdout + result.stderr).splitlines())) <= 80
        assert "\x1b" not in result.stdout + result.stderr
        assert "[bold]" in result.stdout
        assert result.stdout.count("국") == 30


def test_csv_keeps_names_as_text_for_a_spreadsheet(cli, add_run):
    add_run(
        "=1+1", params={"notes": '한국어, "quoted"\nsecond line', "model.shift": -1, "model.tag": " @cmd"}
    )

    output = cli("runs", "--csv").stdout
    (row,) = csv.DictReader(io.StringIO(output.removeprefix("\ufeff"), newline=""))

    assert output.startswith("\ufeff")
    assert (row["name"], row["model.shift"], row["model.tag"]) == ("'=1+1", "-1", "' @cmd")
    assert row["notes"] == '한국어, "quoted"\nsecond line'


def test_runs_that_other_programs_logged_are_listed_and_compared(cli, store):
    ids = [store.client.create_run("0", run_name=name).info.run_id for name in ("theirs", "also theirs")]
    store.client.log_metric(ids[0], "loss", float("nan"))

    assert json.loads(cli("runs", "--json", "name=theirs").stdout)[0]["metrics"] == {"loss": None}
    assert "also theirs" in cli("runs").stdout
    assert "also theirs" in cli("compare", *ids, "--html", "page.html").stdout


def test_an_empty_folder_has_no_runs_and_gets_no_store(cli, workdir):
    assert json.loads(cli("runs", "--json").stdout) == []
    assert "no runs" in cli("runs").stderr
    assert list(workdir.iterdir()) == []


def test_runs_and_compare_import_neither_tensorflow_nor_mlflow(sweep):
    program = (
        "import sys\n"
        "from orchestrator.cli.main import dispatch\n"
        "assert dispatch(['runs']) == dispatch(['compare', 'last', '--html', 'page.html']) == 0\n"
        "assert not {'tensorflow', 'keras', 'mlflow'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
