"""Only scores that were measured alike are ranked against each other."""

import json
from pathlib import Path

import pytest

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import find_run

_SCRIPT = {tags.DATA_FINGERPRINT: "script", tags.VALIDATION_FINGERPRINT: ""}
# What an older run with a higher score has, and what the newer ones have.
_DIFFERENCES = {
    "data": ({"more_tags": {tags.DATA_FINGERPRINT: "other"}}, {}),
    "rows": ({"more_tags": {tags.VALIDATION_FINGERPRINT: "other"}}, {}),
    "target": ({"params": {"data.target": "easy"}}, {"params": {"data.target": "hard"}}),
    "script": (
        {"params": {"script.path": "a.py"}, "more_tags": _SCRIPT},
        {"params": {"script.path": "b.py"}, "more_tags": _SCRIPT},
    ),
    "script's rows": (
        {"params": {"script.path": "a.py"}, "more_tags": _SCRIPT | {tags.VALIDATION_FINGERPRINT: "1"}},
        {"params": {"script.path": "a.py"}, "more_tags": _SCRIPT | {tags.VALIDATION_FINGERPRINT: "2"}},
    ),
}


@pytest.mark.parametrize("difference", _DIFFERENCES)
def test_a_higher_score_on_something_else_does_not_win(cli, store, add_run, difference):
    other, usual = _DIFFERENCES[difference]
    add_run("apart", (0.99,), **other)
    add_run("better", (0.7,), **usual)
    add_run("worse", (0.6,), **usual)

    assert find_run(store, "best").name == "better"
    for key in ("score", "val/accuracy"):
        listed = cli("runs", "--sort", key, "--json")
        assert [run["name"] for run in json.loads(listed.stdout)] == ["better", "worse", "apart"]
        assert "2 sets" in listed.stderr
    compared = json.loads(cli("compare", "apart", "worse", "better", "--json").stdout)
    assert [run["name"] for run in compared["runs"]] == ["better", "worse", "apart"]
    assert compared["best"] is None
    assert "none is called best" in compared["warnings"][0]
    assert "Best run: better" in cli("compare", "worse", "better").stdout


def test_a_scripts_seeds_are_averaged_although_each_splits_its_rows_anew(cli, add_run):
    parent = add_run("sweep", (), more_tags={tags.SWEEP: "identity"})
    for rate in (0.1, 0.2):
        for seed in (0, 1):
            params = {"script.path": "a.py", "script.args.rate": rate, "seed": seed}
            own = {tags.PARENT: parent, tags.VALIDATION_FINGERPRINT: seed}
            add_run(f"{rate},{seed}", (rate + seed / 100,), params=params, more_tags=own)

    compared = json.loads(cli("compare", "sweep", "--json").stdout)

    assert [group["best"]["mean"] for group in compared["groups"]] == pytest.approx([0.205, 0.105])
    assert compared["best"]


def test_the_page_replaces_an_older_page_and_no_other_file(cli, add_run):
    add_run("first")
    Path("train.py").write_text("print('mine')")

    assert cli("compare", "first", "--html", "train.py").returncode == 2
    assert Path("train.py").read_text() == "print('mine')"
    for _ in range(2):
        assert cli("compare", "first", "--html", "page").returncode == 0
