import os
import subprocess
import sys

import pytest

from orchestrator.config.compose import compose, override_stored, sweeper_params
from orchestrator.config.overrides import as_typed, parse
from orchestrator.config.schema import as_dict, from_dict
from orchestrator.errors import UserError

NET = """
import keras
class Net(keras.Model):
    def __init__(self, outputs, hidden=8, **kwargs):
        raise SystemExit("the config must be checked without building the model")
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("+trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("batch_size=3", "Did you mean trainer.batch_size?"),
        ("+experiment=digit", "Did you mean digits?"),
        ("schedule=cosin", "Did you mean cosine?"),
        ("schedule=null", "no schedule named null. Choose from: constant"),
        ("task.class_weights={긍정:2", "{label:weight}"),
        ("task.metrics=3", "Keras has no 3"),
        ("hooks=[{every:2}]", "a mapping with _target_"),
        ("model.dropuot=0.1", "Did you mean model.dropout?"),
        ("+optimizer.learnig_rate=0.1", "Did you mean optimizer.learning_rate?"),
        ("optimizer._target_=keras.optimizers.Adamm", "Did you mean Adam?"),
        ("task.loss=sparse_categorical_crosentropy", "Did you mean sparse_categorical_crossentropy?"),
        ("task.metrics=[Recal]", "Did you mean Recall?"),
        ("model._target_=nowhere.Net", "no module nowhere"),
        ("model=mine.Net", "model._target_=mine.Net"),
        ("trainer.epochs=many", "must be a whole number"),
        ("trainer.epochs=2.5", "must be a whole number"),
        ("trainer.batch_size=null", "must be a whole number"),
        ("optimizer.learning_rate=fast", "must be a number"),
        ("model.hidden=wide", "must be a list"),
        ("model.hidden=[0]", "above 0"),
        ("trainer.batch_size=0", "at least 1"),
        ("optimizer.learning_rate=-1", "at least 0"),
        ("model.dropout=1.5", "under 1"),
        ("trainer.jit=maybe", "auto, false, true"),
        ("schedule.factor=0.1", "schedule=plateau"),
        ("task.class_weights=heavy", "balanced"),
        ("optimizer.use_ema=true", "ema_overwrite_frequency"),
        ("search.grace=2", "search=asha"),
        ("seed=0,1", "Add -m"),
        ("trainer.epochs", "key=value"),
        ("notes=${nothing}", "nothing"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(workdir, override, message):
    with pytest.raises(UserError) as refusal:
        compose([override])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "path",
    [
        "자료/학습 파일.csv",
        "data/year=2024/part.csv",
        "a,b (1) [x].csv",
        "it's é.csv",
        r"C:\data\new.csv",
        "1.50",
        "*.csv",
    ],
)
def test_a_path_is_taken_as_typed(workdir, path):
    assert compose([f"data.path={path}"]).data.path == path


def test_a_mapping_given_to_a_group_sets_its_keys(workdir):
    assert compose(["+experiment=digits", "optimizer={learning_rate:0.5}"]).optimizer["learning_rate"] == 0.5


def test_a_tilde_is_the_home_folder(workdir):
    assert compose(["data.path=~/자료.csv"]).data.path == os.path.expanduser("~/자료.csv")


def test_column_names_and_labels_need_no_quotes(workdir):
    config = compose(
        [
            "data.inputs=[질문, Body Mass (g),'a,b',001]",
            "data.target=답",
            "task.class_weights={긍정:2,부정:1}",
        ]
    )
    assert config.data.inputs == ["질문", "Body Mass (g)", "a,b", "001"]
    assert config.data.target == "답"
    assert config.task["class_weights"] == {"긍정": 2, "부정": 1}
    assert compose(["data.inputs=질문"]).data.inputs == ["질문"]


def test_commas_separate_a_sweeps_values():
    def values(text):
        return [str(value) for value in parse(text).sweep_string_iterator()]

    assert values("data.path=가.csv,나.csv") == ["'가.csv'", "'나.csv'"]
    assert len(values("data.inputs=[가,나],[다]")) == 2
    assert values("seed=range(2)") == ["0", "1"]
    assert not parse("data.inputs=[가,나]").is_sweep_override()


@pytest.mark.parametrize(
    ("quoted", "typed"),
    [
        ("data.path='가 나.csv'", "data.path=가 나.csv"),
        ("data.target='1.50'", "data.target=1.50"),
        ("data.target='null'", "data.target='null'"),
        ("model.name='1'", "model.name='1'"),
        ("seed=1", "seed=1"),
    ],
)
def test_a_command_that_is_shown_keeps_only_the_quotes_that_matter(quoted, typed):
    assert as_typed(quoted) == typed


def test_a_swapped_model_gets_only_the_arguments_that_the_user_gave(workdir):
    write(workdir / "mine.py", NET)
    assert compose(["model._target_=mine.Net"]).model == {"_target_": "mine.Net"}
    assert compose(["model._target_=mine.Net", "model.hidden=4"]).model["hidden"] == 4
    assert compose(["model._target_=mine.Net", "+model.name=net"]).model["name"] == "net"
    with pytest.raises(UserError, match=r"Did you mean model\.hidden"):
        compose(["model._target_=mine.Net", "model.hiden=4"])
    with pytest.raises(UserError, match="Did you mean Net"):
        compose(["model._target_=mine.Nett"])


def test_the_users_conf_folder_is_found_and_wins(workdir):
    write(workdir / "mine.py", NET)
    write(workdir / "conf/optimizer/adam.yaml", "_target_: keras.optimizers.Adam\nlearning_rate: 0.5\n")
    write(
        workdir / "conf/experiment/mine.yaml",
        "# @package _global_\nmodel:\n  _target_: mine.Net\n  hidden: [128, 64]\n",
    )
    config = compose(["+experiment=mine"])
    assert config.optimizer["learning_rate"] == 0.5
    assert config.model == {"_target_": "mine.Net", "hidden": [128, 64]}
    assert compose(["model._target_=mine.Net"]).model == {"_target_": "mine.Net"}
    write(workdir / "other/optimizer/adam.yaml", "_target_: keras.optimizers.Adam\nlearning_rate: 0.25\n")
    assert compose([], config_dir="other").optimizer["learning_rate"] == 0.25


def test_an_experiment_file_without_its_package_line_is_refused(workdir):
    write(workdir / "conf/experiment/mine.yaml", "trainer:\n  epochs: 2\n")
    with pytest.raises(UserError, match="# @package _global_"):
        compose(["+experiment=mine"])


def test_an_experiment_file_can_state_a_sweep(workdir):
    write(
        workdir / "conf/experiment/mine.yaml",
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      seed: 0,1\n",
    )
    assert sweeper_params(["+experiment=mine", "trainer.epochs=1,2"]) == ["seed=0,1"]


def test_a_stored_config_takes_keys_and_groups(workdir):
    config = compose(["+experiment=digits", "trainer.jit=true"])
    assert from_dict(as_dict(config)) == config
    changed = override_stored(as_dict(config), ["device.threads=1", "device=cpu", "trainer.epochs=99"])
    assert (changed.device.kind, changed.device.threads, changed.trainer.epochs) == ("cpu", 1, 99)
    assert changed.trainer.jit is True
    with pytest.raises(UserError, match=r"whole value, as model\.hidden="):
        override_stored(as_dict(config), ["model.hidden.0=64"])


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        ([], 0, "digits"),
        (["--help"], 0, "batch_size"),
        (["+experiment=digits", "data.path=자료", "--cfg", "job"], 0, "path: 자료"),
        (["-m", "seed=0,1", "--cfg", "job"], 0, "without seed=0,1"),
        (["model.dropuot=1"], 2, "model.dropout"),
        (["resum"], 2, "Did you mean resume?"),
    ],
)
def test_help_and_mistakes_import_nothing_heavy_and_leave_no_files(workdir, arguments, status, shown):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert shown in done.stdout + done.stderr
    assert "hydra" in imported or arguments == ["resum"]
    assert not imported & {"tensorflow", "keras", "mlflow", "ray"}
    assert not list(workdir.iterdir())
