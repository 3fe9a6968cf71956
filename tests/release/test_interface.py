"""A program written against version 0.1.0 keeps working. Anything may be added, and nothing changed."""

import importlib.metadata
from pathlib import Path

import pytest

from tests.release import interface
from tests.release.comparison import changed_facts
from tests.release.project import client, recorded, run_named

RELEASED = recorded("interface")


@pytest.mark.slow
def test_every_command_and_flag_is_still_there(cli):
    assert not changed_facts(RELEASED["commands"], interface.commands(cli))


def test_every_config_key_has_its_default(cli):
    assert not changed_facts(RELEASED["config"], interface.config(cli))


def test_every_group_option_is_still_listed(cli):
    assert not RELEASED["group_options"].keys() - set(interface.group_options(cli))


@pytest.mark.slow
@pytest.mark.parametrize("option", RELEASED["group_options"])
def test_a_group_option_gives_the_config_that_it_gave(cli, option):
    changes = RELEASED["group_options"][option]
    kept = {key: value for key, value in RELEASED["config"].items() if key not in changes["drops"]}
    assert not changed_facts(kept | changes["sets"], interface.config(cli, option))


def test_json_output_has_its_fields_and_their_types(cli):
    assert not changed_facts(RELEASED["json_fields"], interface.json_fields(cli))


@pytest.mark.slow
def test_doctors_json_has_its_fields(cli):
    assert not changed_facts(RELEASED["doctor_fields"], interface.doctor_fields(cli))


def test_a_new_run_its_result_and_its_loaded_model_have_their_names(cli):
    # The model has become a logged model, so it is listed by its path, and not among the run's own files.
    assert changed_facts(RELEASED["new_run"], interface.new_run(cli)) == ["artifact model is gone"]
    run_id = run_named("new").info.run_id
    assert "model/MLmodel" in [file.path for file in client().list_artifacts(run_id, "model")]
    assert Path(client().download_artifacts(run_id, "model"), "MLmodel").exists()


def test_the_python_api_and_every_target_path_keep_their_signatures():
    assert not changed_facts(RELEASED["python_names"], interface.python_names(RELEASED["python_paths"]))


def test_the_installed_command_keeps_its_entry_point():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="orchestrator")
    assert script.value == "orchestrator.cli.main:main"


def released_function(run, checkpoint="best"): ...


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda run, checkpoint="best", device=None: None, True),
        (lambda run, checkpoint="last": None, False),
        (lambda run: None, False),
        (lambda run, device=None, checkpoint="best": None, False),
        (lambda run, checkpoint="best", *, device: None, False),
    ],
)
def test_only_an_optional_parameter_at_the_end_may_be_added(function, is_compatible):
    released, found = (interface.signature("load", each) for each in (released_function, function))
    assert (not changed_facts(released, found)) == is_compatible
