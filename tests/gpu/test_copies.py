"""A step on a GPU copies and waits no more than one of `fit`. The stand-in's counts are exact."""

import json

import pytest
from omegaconf import OmegaConf

from orchestrator.config.compose import compose
from tests.gpu.machines import ROOT

BETWEEN_HOST_AND_DEVICE = ("to_host", "to_device", "waits")
WITHOUT_TEXT = ["table", "table_ensemble", "regression", "labels", "array", "several", "images", "mask"]


@pytest.fixture(scope="module")
def table(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    finished = standin.python(
        "-m", "tests.gpu.copies", "--json", cwd=folder, trust_values=False, timeout=1200
    )
    assert finished.returncode == 0, finished.stderr
    (folder / "table.json").write_text(finished.stdout)
    return json.loads(finished.stdout)


@pytest.mark.parametrize("count", BETWEEN_HOST_AND_DEVICE)
def test_a_step_copies_and_waits_no_more_than_fit(table, count):
    assert all(row["fit"][count] > 0 for row in table.values())
    assert {name: row for name, row in table.items() if row["ours"][count] > row["fit"][count]} == {}


def test_a_step_makes_no_more_copies_than_fit_with_those_on_the_device(table):
    def copies(counts):
        return counts["to_host"] + counts["to_device"] + counts["on_device"]

    assert {name: row for name, row in table.items() if copies(row["ours"]) > copies(row["fit"])} == {}


@pytest.mark.parametrize("name", [*WITHOUT_TEXT, "table+xla", "dense+xla"])
def test_steps_on_rows_of_one_shape_need_nothing_of_the_host_within_a_block(table, name):
    assert [table[name]["within_block"][count] for count in BETWEEN_HOST_AND_DEVICE] == [0, 0, 0]


def test_no_built_in_task_copies_to_the_host_within_a_block(table):
    from tests.gpu.copies.tasks import TASKS

    assert {name: table[name]["within_block"]["to_host"] for name in TASKS} == dict.fromkeys(TASKS, 0)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["task", "model"])
def test_every_built_in_task_and_model_is_counted(group, tmp_path, monkeypatch):
    from tests.gpu.copies.tasks import TASKS, write_data

    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    built_in = {OmegaConf.load(file)["_target_"] for file in (ROOT / "conf" / group).glob("*.yaml")}
    counted = {getattr(compose(overrides.split()), group)["_target_"] for overrides, _ in TASKS.values()}
    assert counted == built_in
