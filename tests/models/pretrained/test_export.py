"""A fine-tuned model exports to each format, and neither the export nor its use needs the preset."""

import shutil

import numpy as np
import pytest
from PIL import Image

import orchestrator
from orchestrator.inference.exports import onnx
from orchestrator.inference.exports.registry import FORMATS
from tests.inference.every_task import assert_agrees
from tests.models.pretrained.test_training import command

TASKS = {
    "text": ("text", "data.inputs=[a]", "data.target=label"),
    "retrieval": ("pairs", "data.inputs=[a,b]"),
    "images": ("images",),
}
UNUSUAL = ["", "가개 노누", "unseen quiz " * 30]


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        ("text", ["onnx"]),
        pytest.param("retrieval", list(FORMATS), marks=pytest.mark.slow),
        pytest.param("images", ["onnx"], marks=pytest.mark.slow),
    ],
)
def test_it_exports_and_predicts_without_its_preset(bert, vit, sentences, workdir, monkeypatch, task, kinds):
    monkeypatch.setattr(onnx, "_LARGE_WEIGHT", 64)  # so that it is converted as a real encoder is
    experiment, *keys = TASKS[task]
    preset, data = shutil.copytree(vit if task == "images" else bert, workdir / "preset"), sentences
    if task == "images":
        data, random = workdir / "images", np.random.default_rng(0)
        for index in range(12):
            (folder := data / str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{index}.png")
    quick = ["trainer.max_steps=2", "optimizer.learning_rate=0.01"]
    run = orchestrator.train(command(experiment, preset, data, *keys, *quick))
    shutil.rmtree(preset)

    model = orchestrator.load(run.id)
    inputs = [data] if task == "images" else [data, dict.fromkeys(model.inputs, UNUSUAL)]
    for kind in kinds:
        model.export(kind, kind)
        exported = orchestrator.load(kind)
        for rows in inputs:
            assert_agrees(exported.predict(rows), model.predict(rows))
        assert ("tokenizers==" in (workdir / kind / "requirements.txt").read_text()) == (task != "images")
        assert '"rows_are_real": true' in (workdir / kind / "data/model.json").read_text("utf-8")
