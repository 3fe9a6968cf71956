"""Evaluation takes more rows at once than a step, and gives way where they do not fit."""

import pytest
import tensorflow as tf

import orchestrator
from orchestrator.engine.evaluation import Scorer
from tests.runs import SMALL

TINY = [*SMALL, "model.hidden=[4]", "trainer.epochs=1"]


@pytest.mark.slow
def test_validation_halves_its_batches_until_they_fit_and_a_resume_keeps_them(cli, monkeypatch, capsys):
    usual = orchestrator.train(TINY)
    results = Scorer.results
    sizes = []

    def on_a_small_device(scorer, rows, size):
        sizes.append(size)
        if size > 20:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating")
        return results(scorer, rows, size)

    monkeypatch.setattr(Scorer, "results", on_a_small_device)
    small = orchestrator.train([*TINY, "resume=never"])

    assert sizes[:3] == [60, 30, 15]
    assert "batches of 15 rows" in capsys.readouterr().err
    assert small.weights_sha256 == usual.weights_sha256
    assert small.metrics["val/loss"] == pytest.approx(usual.metrics["val/loss"])

    sizes.clear()
    assert cli("resume", small.id, "trainer.epochs=2").returncode == 0
    assert set(sizes) == {15}
