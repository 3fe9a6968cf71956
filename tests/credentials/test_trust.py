"""Code from a shared server runs only once the user has agreed."""

import io
import sys

import pytest

import orchestrator
from orchestrator.config.trust import code_in_config
from orchestrator.errors import UserError
from orchestrator.store.tracking import trust
from tests.runs import SMALL

MODULE = """
import os

def note(event):
    pass

def same(batch):
    return batch

with open("imported", "a"):
    pass
"""


@pytest.mark.parametrize(
    ("values", "is_harmless"),
    [
        ({"model": {"_target_": "orchestrator.models.mlp.mlp", "preset": "team/model-1.5"}}, True),
        ({"optimizer": {"_target_": "keras.optimizers.Adam"}, "hooks": ["theirs.note"]}, True),
        ({"script": {"path": "theirs.py"}}, True),
        ({"hooks": [{"_target_": "subprocess.run"}]}, False),
        ({"hooks": ["theirs.os.system"]}, False),
        ({"task": {"loss": {"_target_": "keras.utils.get_file"}}}, False),
        ({"model": {"_target_": "orchestrator.files.write_atomically"}}, False),
        ({"data": {"source": "elsewhere.rows"}}, False),
        ({"data": {"path": "${oc.env:HOME}"}}, False),
        ({"script": {"path": sys.executable}}, False),
    ],
)
def test_a_config_needs_trust_unless_it_names_only_built_in_parts_and_the_users_own(
    workdir, values, is_harmless
):
    (workdir / "theirs.py").write_text(MODULE)
    assert (not code_in_config(values, uses_own_modules=True)) == is_harmless


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
def test_no_command_runs_a_servers_code_before_the_user_agrees(workdir, server, cli, monkeypatch):
    uri = f"tracking.uri={server.uri}"
    (workdir / "theirs.py").write_text(MODULE)
    rows = workdir / "rows.csv"
    rows.write_text("size,label\n" + "".join(f"{size},{size > 20}\n" for size in range(40)))
    table = ["+experiment=table", f"data.path={rows}", "data.target=label", "trainer.epochs=1", uri]
    prepared = orchestrator.train([*table, "data.transform=theirs.same"]).id
    hooked = orchestrator.train([*table, "hooks=[theirs.note]"]).id
    plain = orchestrator.train([*SMALL, uri]).id
    assert cli("predict", prepared, rows, uri).returncode == 0  # this folder wrote that code

    (workdir / "other").mkdir()
    monkeypatch.chdir("other")
    for arguments in (
        ["resume", hooked, "trainer.epochs=2"],
        ["fork", hooked],
        ["rerun", hooked],
        ["export", hooked, "exported", "--format", "keras"],
        ["predict", prepared, rows],
        ["evaluate", prepared],
        ["export", prepared, "exported"],
    ):
        done = cli(*arguments, uri)
        assert (done.returncode, "--trust-code" in done.stderr) == (2, True), done.stderr
    with pytest.raises(UserError, match="trust_code=True"):
        orchestrator.load(prepared, tracking_uri=server.uri)
    with pytest.raises(UserError, match="trust_code=True"):
        orchestrator.load(hooked, tracking_uri=server.uri).keras_model()
    assert cli("predict", hooked, rows, uri).returncode == 0  # its graph needs no code
    assert cli("resume", plain, "trainer.epochs=3", uri).returncode == 0
    monkeypatch.setattr(trust, "is_interactive", lambda: True)
    monkeypatch.setattr(sys, "stdin", Terminal("n\ny\n"))
    assert cli("predict", prepared, rows, uri).returncode == 2
    assert not (workdir / "other/imported").exists()

    assert cli("predict", prepared, rows, uri).returncode == 0
    assert (workdir / "other/imported").exists()
    assert orchestrator.load(hooked, tracking_uri=server.uri, trust_code=True).keras_model()
    assert cli("resume", hooked, "trainer.epochs=2", uri, "--trust-code").returncode == 0
    assert "--trust-code" in cli("rerun", hooked, uri).stderr  # taking a run over does not make it one's own
