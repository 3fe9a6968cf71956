"""Each stored format is brought to its newest version as it is read."""

import copy
import random

import numpy as np
import pytest

from orchestrator.config.compose import compose
from orchestrator.config.user_code import import_object
from orchestrator.engine.build import _make_task
from orchestrator.engine.python_state.global_generators import restore_generators
from orchestrator.errors import UserError
from orchestrator.store import migrations
from orchestrator.store.tracking.store import RunInfo

FIRST_RELEASE = {"orchestrator.format": "1"}
REGRESSION = "orchestrator.tasks.regression.Regression"


def config_with(target, **task):
    return {"task": {"_target_": target, **task}, "data": {"target_kind": "number"}}


def test_steps_run_in_order_from_the_stored_version_and_leave_their_input_alone():
    def append(number):
        return lambda content: content["steps"].append(number) or content

    stored = {"format": 2, "steps": []}
    before = copy.deepcopy(stored)
    assert migrations.Format([append(1), append(2), append(3)]).upgrade(stored, "it") == {"steps": [2, 3]}
    assert stored == before


def test_a_later_version_is_refused():
    with pytest.raises(UserError, match=r"numerics\.json has format version 99"):
        migrations.NUMERICS.upgrade({"format": 99}, "numerics.json")


@pytest.mark.parametrize(
    ("stored", "ordered"), [({"format": 1}, False), ({"format": 3, "revision": 2}, True)]
)
def test_a_revision_becomes_ordered_sums(stored, ordered):
    assert migrations.NUMERICS.upgrade({"hardware": "x86_64", **stored}, "it")["ordered_sums"] is ordered


def test_a_preprocessor_keeps_its_guessed_encodings():
    reading = {"rules": 2, "keeps_structs": False, "guesses": {"a1": "cp949", "b2": "cp949"}}
    upgraded = migrations.PREPROCESSOR.upgrade({"format": 3, "reading": reading}, "it")
    assert upgraded["reading"] == {"keeps_structs": False, "guesses": ["cp949"]}


def test_the_generators_that_hooks_stored_as_lists_draw_the_same_numbers():
    np.random.normal()  # which leaves a second number waiting
    name, words, *rest = np.random.get_state()
    version, python_words, gaussian = random.getstate()
    generators = {"numpy": [name, words.tolist(), *rest], "python": [version, list(python_words), gaussian]}
    expected = [np.random.normal(), np.random.normal(), random.random()]

    header = {"format": 2, "progress": {"callback_states": {"hook_generators": generators}}}
    progress = migrations.CHECKPOINT.upgrade(header, "it")["progress"]
    restore_generators(progress["callback_states"]["hook_generators"])

    assert [np.random.normal(), np.random.normal(), random.random()] == expected


@pytest.mark.parametrize(
    ("run_tags", "is_migrated"),
    [
        (FIRST_RELEASE, True),
        ({"orchestrator.format": "2", "orchestrator.conventions": "1"}, True),
        ({"orchestrator.format": "1", "orchestrator.conventions": "2"}, False),
        ({"orchestrator.format": "3", "orchestrator.conventions": "1"}, False),
    ],
)
def test_the_first_releases_scaling_becomes_task_keys(run_tags, is_migrated):
    task = migrations.run_config(config_with(REGRESSION, scale_numbers=False), run_tags)["task"]
    assert task.get("standardize", False) is is_migrated
    assert task["scale_numbers"] is False
    assert bool(migrations.corrections(run_tags)) is is_migrated


@pytest.mark.parametrize(
    ("loss", "is_standardised"),
    [("huber", True), ("mine.hinge", True), ("bce", False), ({"_target_": "keras.losses.Dice"}, False)],
)
def test_a_target_stays_standardised_unless_that_was_a_fault(loss, is_standardised):
    task = migrations.run_config(config_with(REGRESSION, loss=loss), FIRST_RELEASE)["task"]
    assert ("standardize" in task) is is_standardised


@pytest.mark.parametrize(
    ("params", "run_tags", "folds"),
    [
        ({}, {"orchestrator.folds": "4"}, 4),
        ({"data.folds": "3", "data.fold": "None"}, {}, 3),
        ({"data.folds": "3", "data.fold": "0"}, {}, 0),
        ({"data.folds": "3", "data.fold": "None"}, {"orchestrator.sweep": "a1"}, 0),
        ({"data.folds": "None", "data.fold": "None"}, {}, 0),
        ({}, {}, 0),
    ],
)
def test_a_parent_of_folds_is_known_by_its_tag_and_an_earlier_one_by_its_params(params, run_tags, folds):
    run = RunInfo("a1", "digits-1", "FINISHED", "1", 0.0, 1.0, "", params, {}, run_tags)
    assert run.folds == folds


def test_an_earlier_models_folder_has_no_folds():
    assert migrations.MODEL.upgrade({"format": 3, "run_id": "a1"}, "it") == {"run_id": "a1", "folds": 0}


def test_a_task_of_the_users_own_takes_the_migrated_keys(workdir):
    (workdir / "plain_task.py").write_text(
        "import orchestrator\n\nclass Plain(orchestrator.Task):\n    pass\n"
    )
    config = compose(["+experiment=digits", "task._target_=plain_task.Plain", "task.scale_images=false"])
    section = migrations.run_config(config_with("plain_task.Plain") | {"task": config.task}, FIRST_RELEASE)[
        "task"
    ]
    task_type = import_object("plain_task.Plain")

    task = _make_task(task_type, section)

    assert (task.scale_images, task.scale_numbers) == (False, True)
    assert "train_step" in task.ignore_methods
    with pytest.raises(UserError, match=r"task\.standardize"):
        _make_task(task_type, section | {"standardize": False})
