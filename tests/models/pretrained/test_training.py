import json
import shutil

import numpy as np
import pytest
from PIL import Image

import orchestrator
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.file import read_checkpoint
from tests.runs import assert_resumes_exactly, curves, run_info
from tests.tiny_encoders import LENGTH, own_ids, text_encoder, token_vectors

pytestmark = pytest.mark.usefixtures("workdir")


def command(experiment, preset, data, *more):
    return [
        f"+experiment={experiment}",
        "model=pretrained",
        f"model.preset={preset}",
        f"data.path={data}",
        "model.head_rate=2",
        *more,
    ]


def checkpoints(workdir, run):
    return next(workdir.rglob(f"{run.id}/files/checkpoints"))


def test_before_training_a_run_embeds_as_the_publisher_does_and_needs_no_preset_later(
    bert, sentences, workdir, capsys
):
    copy = shutil.copytree(bert, workdir / "copy")
    keys = ["data.inputs=[a,b]", "data.target=score", "optimizer.learning_rate=0", "trainer.max_steps=1"]
    run = orchestrator.train(command("similarity", copy, sentences, *keys))
    recorded = json.loads(run_info(run.id).tags["preset_files"])
    assert {"model.safetensors", "vocab.txt", "1_Pooling/config.json"} <= recorded.keys()
    shutil.rmtree(copy)
    texts = ["An apple", "가개 노누", "", "unseen quiz " * 30]
    expected = np.array([token_vectors(bert, [0, *own_ids(text)[: LENGTH - 2], 2]).mean(0) for text in texts])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(orchestrator.load(run.id).embed(texts), expected, atol=1e-5)
    assert f"In 1 row, a has more than {LENGTH} tokens" in capsys.readouterr().err


def test_a_frozen_encoder_runs_once_is_saved_once_and_scores_as_a_loaded_run_does(sentences, workdir, capsys):
    preset = text_encoder(workdir / "bert")
    keys = [
        "data.inputs=[a]",
        "data.target=label",
        "trainer.freeze=[encoder]",
        "optimizer.learning_rate=0.01",
    ]
    run = orchestrator.train(command("text", preset, sentences, *keys, "checkpoint.every_steps=2"))
    assert capsys.readouterr().err.count("rows are encoded once") == 2
    curve = curves(run.id)["val/loss"]
    assert curve[-1][1] < curve[0][1] < np.log(2)
    loaded = orchestrator.load(run.id, checkpoint="last")
    assert loaded.evaluate()["val/loss"] == pytest.approx(curve[-1][1], abs=1e-5)

    folder = checkpoints(workdir, run)
    (frozen,), steps = list(folder.glob("frozen-*")), sorted(folder.glob("step-*"))
    assert len(steps) >= 3 and max(step.stat().st_size for step in steps) < frozen.stat().st_size / 4
    assert read_checkpoint(folder.parent / "model/data/weights.npz").step

    # Other weights under the same name are another run, and their vectors are not taken from the store.
    text_encoder(preset, seed=1)
    other = orchestrator.train(command("text", preset, sentences, *keys))
    assert run_info(other.id).tags["preset_sha256"] != run_info(run.id).tags["preset_sha256"]
    assert curves(other.id)["val/loss"] != curve
    with pytest.raises(UserError, match=r"model\.safetensors of .* has changed since"):
        orchestrator.train(command("text", preset, sentences, *keys, f"init_from={run.id}"))


def test_retrieval_learns_from_pairs_alone_with_mined_negatives(bert, sentences, workdir):
    keys = ["data.inputs=[a,b]", "data.hard_negatives=2", "optimizer.learning_rate=0.01", "model.dropout=0"]
    run = orchestrator.train(command("pairs", bert, sentences, *keys, "trainer.log_every=3"))
    found = curves(run.id)
    assert found["train/loss"][-1][1] < found["train/loss"][0][1]
    assert np.load(checkpoints(workdir, run).parent / "hard-negatives.npy").shape == (72, 2)
    scores = orchestrator.load(run.id, checkpoint="last").evaluate()
    for name in ("val/recall_at_1", "val/recall_at_10", "val/mrr", "val/mrr_of_all"):
        assert scores[name] == pytest.approx(found[name][-1][1])


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["[]", "[encoder]"])
def test_each_word_gets_a_tag(bert, sentences, freeze):
    keys = ["data.inputs=[a]", "data.target=tags", "data.target_kind=tags", f"trainer.freeze={freeze}"]
    run = orchestrator.train(command("text", bert, sentences, *keys, "optimizer.learning_rate=0.01"))
    loaded, curve = orchestrator.load(run.id, checkpoint="last"), curves(run.id)["val/loss"]
    assert loaded.evaluate()["val/loss"] == pytest.approx(curve[-1][1], abs=1e-5)
    assert curve[-1][1] < curve[0][1] < np.log(3)
    assert list(map(len, loaded.predict(["don't saw \u200b 7", "plum"])["prediction"])) == [4, 1]


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["[]", "[encoder]"])
def test_images_of_any_size_are_classified(vit, workdir, freeze, capsys):
    for index in range(40):
        folder = workdir / "images" / ["dark", "light"][index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (10 + index, 12), index + 200 * (index % 2)).save(folder / f"{index}.png")
    keys = [f"trainer.freeze={freeze}", "optimizer.learning_rate=0.01"]
    run = orchestrator.train(command("images", vit, "images", *keys))
    assert ("may undo what a ViT has learned" in capsys.readouterr().err) == (freeze == "[]")
    answers = orchestrator.load(run.id, checkpoint="last").predict(
        ["images/dark/0.png", "images/light/1.png"]
    )
    assert list(answers["prediction"]) == ["dark", "light"]


@pytest.mark.slow
def test_labelled_pairs_score_alike_from_frozen_vectors_and_from_text(bert, sentences):
    keys = ["data.inputs=[a,b]", "data.target=same", "trainer.freeze=[encoder]", "trainer.epochs=1"]
    run = orchestrator.train(command("pairs", bert, sentences, *keys))
    for name, value in orchestrator.load(run.id).evaluate().items():
        assert value == pytest.approx(curves(run.id)[name][-1][1], abs=1e-5)


@pytest.mark.slow
def test_a_killed_run_with_hard_negatives_and_frozen_weights_resumes_exactly(bert, sentences):
    keys = [
        "data.inputs=[a,b]",
        "data.hard_negatives=1",
        "trainer.batch_size=8",
        "optimizer.learning_rate=0.01",
    ]
    assert_resumes_exactly(command("pairs", bert, sentences, *keys))
