import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestrator
from tests.runs import assert_resumes_exactly, curve
from tests.samples import PHRASES, write_csv

GAN = ["+experiment=gan", "trainer.eval_every=20"]
SEQ2SEQ = ["+experiment=own_seq2seq", "data.path=talk.csv", "model.units=32", "task.samples=0"]


@pytest.fixture
def examples(workdir):
    source = Path(__file__).parents[2] / "examples"
    shutil.copytree(source / "conf", workdir / "conf")
    for module in source.glob("*.py"):
        shutil.copy(module, workdir)
    write_csv("talk.csv", [{"question": question, "answer": answer} for question, answer in PHRASES])


@pytest.mark.slow
def test_one_can_chat_with_the_subclassed_seq2seq_after_its_source_is_gone(examples, cli, monkeypatch):
    done = cli(*SEQ2SEQ, "trainer.epochs=150")
    assert (done.returncode, "warning" in done.stderr.lower()) == (0, False)
    Path("own_seq2seq.py").unlink()
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{question}\n" for question, _ in PHRASES[:5])))
    assert cli("chat", "last").stdout.splitlines() == [answer for _, answer in PHRASES[:5]]


@pytest.mark.slow
def test_the_gan_learns_and_logs_its_samples(examples, capsys):
    run = orchestrator.train([*GAN, "trainer.epochs=60", "trainer.eval_every=100", "trainer.jit=false"])
    assert "stateful" not in capsys.readouterr().err
    assert run.best_score < 0.8 * curve(run.id, "val/pixel_gap")[0][1]
    assert "train/discriminator_loss" in run.metrics
    assert Image.open(next(Path("mlruns").rglob("samples/*.png"))).size == (64, 64)
    model = orchestrator.load("last")
    assert model.evaluate()["val/pixel_gap"] == run.best_score
    assert 0 < model.predict(np.zeros((1, 8, 8)))["prediction"][0] < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [[*GAN, "trainer.epochs=2"], [*SEQ2SEQ, "trainer.batch_size=4", "trainer.epochs=4"]],
    ids=["gan", "seq2seq"],
)
def test_a_killed_example_resumes_bit_for_bit(examples, overrides):
    assert_resumes_exactly(overrides)


def test_init_writes_a_project_that_trains(cli, monkeypatch):
    assert "+experiment=mine" in cli("init", "새 project").stdout
    monkeypatch.chdir("새 project")
    run = orchestrator.train(["+experiment=mine", "trainer.epochs=4"])
    assert run.metrics["val/error_rate"] == 1 - run.metrics["val/accuracy"] < 0.2


def test_init_replaces_no_file(cli):
    Path("README.md").write_text("mine", "utf-8")
    assert "kept your README.md" in cli("init", ".").stdout
    Path("mine.py").write_text("edited", "utf-8")
    assert cli("init", ".").returncode == 2
    assert [Path(name).read_text("utf-8") for name in ("README.md", "mine.py")] == ["mine", "edited"]
