"""Secrets stay out of all that the commands store, and come back when needed. All of them are made up."""

import re
import zipfile
from pathlib import Path

import keras
import pytest

import orchestrator
from orchestrator.analysis.source import surroundings
from orchestrator.config.compose import compose
from orchestrator.config.identity import essential_values, modules_of, settings_hash
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.redaction import without_secrets
from orchestrator.runs.earlier_runs import earlier_code_hash
from orchestrator.runtime.stacks import Line
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from tests.runs import SMALL, run_ids, run_info
from tests.workloads.script.launch import command

SCRIPT = """
import argparse
import keras, numpy as np
import private

SERVICE_TOKEN = "MADEup101"
parser = argparse.ArgumentParser()
parser.add_argument("-w", "--password")
parser.add_argument("--token")
parser.add_argument("--vendor", default=private.VENDOR_KEY)
options = parser.parse_args()

class Report(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.login = [SERVICE_TOKEN, options.password, options.vendor, private.PHRASE]
        self.first = SERVICE_TOKEN
        self.phrase = private.PHRASE
        self.epochs = 0

    def on_epoch_end(self, epoch, logs):
        self.epochs += 1

keras.utils.set_random_seed(0)
x = np.arange(64.0).reshape(16, 4) / 64
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
report = Report()
model.fit(x, x.sum(1), batch_size=4, epochs=3, verbose=0, callbacks=[report])
print(options.token, report.epochs, report.first, *report.login)
"""
HOOK = """
API_KEY = "MADEup201"

class Report:
    def __init__(self, password, address):
        self.login = [API_KEY, password, address]

    def __call__(self, event):
        print("login", *self.login)
        if event.step > 8 and __import__("os").path.exists("stop"):
            raise KeyboardInterrupt
"""
MODEL = """
import keras

class Licensed(keras.layers.Dense):
    def __init__(self, vendor, **options):
        super().__init__(**options)
        self.vendor = vendor

    def get_config(self):
        return super().get_config() | {"vendor": self.vendor}

def build(outputs, vendor):
    return keras.Sequential([keras.layers.Flatten(), Licensed(vendor, units=outputs)])
"""
EXPERIMENT = """\
# @package _global_
defaults: [digits]
hooks:
  - {_target_: reporting.Report, password: MADEup202, address: 'x://me:MADEup203@chat.example'}
"""
OWN = ["+experiment=own", *SMALL[1:], "checkpoint.every_steps=4"]


def leaks(*folders):
    found = set()
    for folder in map(Path, ("mlruns", ".orchestrator", *folders)):
        files = [file for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
        for file in [*files, *Path().glob("mlflow.db*")]:
            content = file.read_bytes()
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    content += b"".join(map(archive.read, archive.namelist()))
            found |= {(str(file), text) for text in re.findall(rb"MADEup\d+", content.replace(b"\0", b""))}
    return found


@pytest.fixture
def project(workdir):
    (workdir / "reporting.py").write_text(HOOK)
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/own.yaml").write_text(EXPERIMENT)
    return workdir


def renew(*files):
    for file in map(Path, files):
        file.write_text(re.sub(r"(MADEup\d+)", r"\g<1>9", file.read_text()))


@pytest.mark.slow
def test_a_script_stores_no_secret_and_goes_on_with_renewed_ones(workdir, cli):
    open_store()
    (workdir / ".gitignore").write_text("private.py\n")
    (workdir / "train.py").write_text(SCRIPT)
    (workdir / "private.py").write_text('PHRASE = "MADEup102"\nVENDOR_KEY = "MADEup103"')
    start = ["run", "checkpoint.every_steps=2", "train.py", "--token", "word"]
    assert command(workdir, *start, "-w", "MADEup104", kill_at=6).returncode == -9
    assert not leaks()

    renew("train.py")
    assert command(workdir, *start, "-w", "MADEup1049", kill_at=10).returncode == -9
    (run_id,) = run_ids()
    refused = command(workdir, "resume", "last")
    assert refused.returncode == 2
    assert "script.args.password=" in refused.stderr
    done = command(workdir, "resume", "last", "script.args.password=MADEup105")
    assert done.stdout == "word 3 MADEup1019 MADEup1019 MADEup105 MADEup103 MADEup102\n", done.stderr
    run = run_info(run_id)
    assert run.params["script.args.token"] == "word"
    assert not run.tags.keys() & {tags.CODE_CHANGED, tags.NOT_BIT_EXACT}

    again = command(workdir, "rerun", "last", "script.args.password=MADEup106")
    assert again.returncode == 0, again.stderr
    assert "MADEup1019 MADEup106 MADEup103 MADEup102" in again.stdout
    assert cli("export", run_id, "exported").returncode == 0
    assert not leaks("exported")


def test_a_config_stores_no_secret_and_takes_them_again_from_the_working_folder(project, cli):
    (project / "stop").touch()
    assert cli(*OWN).returncode == 130
    renew("reporting.py", "conf/experiment/own.yaml")
    assert "Continuing" in cli(*OWN).stderr
    (project / "stop").unlink()
    done = cli("resume", "last")
    assert "login MADEup2019 MADEup2029 x://me:MADEup2039@chat.example" in done.stdout, done.stderr
    assert "code has changed" not in done.stderr
    assert len(run_ids()) == 1
    assert not leaks()

    (project / "reporting.py").unlink()
    assert "API_KEY in reporting.py" in cli("rerun", "last").stderr
    (project / "conf/experiment/own.yaml").unlink()
    assert "hooks.0.password held a credential" in cli("rerun", "last").stderr


@pytest.mark.slow
def test_an_unfinished_run_under_the_earlier_hashes_is_found_by_its_command(project, cli):
    (project / "stop").touch()
    cli(*OWN)
    (run_id,) = run_ids()
    config = compose(OWN)
    earlier = settings_hash(config, essential_values(config, without_secrets))
    assert earlier != run_info(run_id).tags[tags.SETTINGS_HASH]
    client = open_store().client
    client.set_tag(run_id, tags.SETTINGS_HASH, earlier)
    client.set_tag(run_id, tags.CODE_HASH, earlier_code_hash(modules_of(config)))
    (project / "stop").unlink()
    assert orchestrator.train(OWN).id == run_id
    assert tags.CODE_CHANGED not in run_info(run_id).tags


@pytest.mark.slow
def test_a_sweep_stores_no_secret_and_its_trials_have_them(project, cli):
    done = cli("-m", *OWN, "seed=0,1", "search.parallel=1")
    assert done.returncode == 0, done.stderr
    assert "login" in done.stdout + done.stderr
    more = cli("resume", "last", "seed=2", "run_name=renamed", "notes=a third seed")
    assert more.returncode == 0, more.stderr
    assert "Finished renamed" in more.stdout
    assert not leaks()
    (project / "reporting.py").unlink()
    assert "API_KEY in reporting.py" in cli("resume", "renamed", "seed=3").stderr


@pytest.mark.slow
def test_a_keras_file_holds_no_secret_from_a_constructor(workdir, cli, monkeypatch):
    monkeypatch.setenv("VENDOR_KEY", "MADEup501")
    (workdir / "licensed.py").write_text(MODEL)
    orchestrator.train([*SMALL, "model._target_=licensed.build", "model.vendor=${oc.env:VENDOR_KEY}"])
    done = cli("export", "last", "exported", "--format", "keras")
    assert done.returncode == 0, done.stderr
    assert not leaks("exported")


def test_a_default_from_the_environment_must_be_there_again(workdir, cli, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setenv("VENDOR_KEY", "MADEup301")
    monkeypatch.setattr("orchestrator.workloads.script.workload.execute_script", record_a_default)
    (workdir / "train.py").write_text("pass")
    assert cli("run", "train.py").returncode == 130
    monkeypatch.delenv("VENDOR_KEY")
    assert "set the environment variable VENDOR_KEY" in cli("resume", "last").stderr


def record_a_default(script, _patches):
    with script.run.checking():
        script.run.recorder.log_params({"script.args.vendor": "MADEup301"})
    raise KeyboardInterrupt


class Notify(keras.callbacks.Callback):
    def __init__(self, token):
        super().__init__()
        self.token = token
        self.headers = {"api_key": token, "sent": 0}
        self.unit = {"token": "word"}
        self.sent = 0


def test_a_restored_callback_keeps_its_live_secret():
    saved = Notify("MADEup401")
    state = PythonState({"notify": saved})
    saved.sent = saved.headers["sent"] = 3
    saved.unit["token"] = "character"
    saved.history = [saved.token]
    changes = state.changes()
    assert "MADEup" not in repr(changes)

    resumed = Notify("MADEup402")
    assert PythonState({"notify": resumed}).restore(changes) == []
    assert (resumed.token, resumed.history, resumed.sent) == ("MADEup402", ["MADEup402"], 3)
    assert resumed.headers == {"api_key": "MADEup402", "sent": 3}
    assert resumed.unit == {"token": "character"}


def test_a_secret_that_cannot_be_found_again_is_reported_and_not_stored():
    saved = Notify(None)
    state = PythonState({"notify": saved})
    saved.token = "MADEup403"
    assert state.changes()["lost"] == ["notify.token"]
    assert "MADEup" not in repr(state.changes())


def test_a_diagnosis_quotes_a_line_without_its_secret(workdir):
    (workdir / "slow.py").write_text('rows = fetch(password="fish", token="word")\n')
    assert (
        surroundings(Line(str(workdir / "slow.py"), 1)).text == 'rows = fetch(password="***", token="word")'
    )
