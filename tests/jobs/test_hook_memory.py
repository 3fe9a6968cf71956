"""What a hook remembers survives a resume, and its secrets reach no checkpoint."""

from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.user_code import forget_modules
from tests.runs import SMALL, curve, run_info

PASSWORD = "vT4kq9Zx-harbour-81Lm"
RUN = [*SMALL, "trainer.epochs=3", "trainer.jit=false", "checkpoint.every_steps=8"]
HOOKS = """
import os, threading

SEEN = []


class Counting:
    def __init__(self):
        self.calls = 0
        self.scale = 1

    def __call__(self, evaluation):
        self.calls += 1
        SEEN.append(evaluation.step)
        if self.calls == 1:
            evaluation.state.update(login={"password": os.environ["DB_PASSWORD"]}, first=evaluation.step)
        evaluation.log("calls", self.calls * self.scale)
        evaluation.log("steps", sum(SEEN))
        evaluation.log("first", evaluation.state["first"])
        evaluation.log("logged_in", float(evaluation.state["login"]["password"] == os.environ["DB_PASSWORD"]))


class Locking:
    lock = None

    def __call__(self, evaluation):
        self.lock = self.lock or threading.Lock()
"""


def values(run_id, key):
    return [value for _, value in curve(run_id, key)]


@pytest.fixture
def hooks(workdir, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    Path("remembering.py").write_text(HOOKS)
    return Path("remembering.py")


def test_attributes_globals_and_state_are_restored_and_no_file_holds_the_secret(hooks, stop_early, cli):
    run_id = stop_early([*RUN, "hooks=[remembering.Counting]"], step=8)
    hooks.write_text(HOOKS.replace("self.scale = 1", "self.scale = 10"))
    forget_modules(["remembering.Counting"])

    done = cli("resume", run_id)

    assert done.returncode == 0, done.stderr
    assert values(run_id, "calls") == [1, 20, 30]  # the edit counts, as the hook never changed that attribute
    assert values(run_id, "steps") == [8, 24, 48]
    assert values(run_id, "first") == [8, 8, 8]
    assert values(run_id, "logged_in") == [1, 1, 1]
    assert "not_bit_exact" not in run_info(run_id).tags
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


@pytest.mark.slow
def test_an_attribute_that_no_checkpoint_can_hold_is_named_on_the_run(hooks, stop_early):
    overrides = [*RUN, "hooks=[remembering.Locking]"]
    run_id = stop_early(overrides, step=8)
    assert orchestrator.train(overrides).id == run_id
    assert run_info(run_id).tags["not_bit_exact"] == "from step 8: hooks[0].lock could not be restored"
