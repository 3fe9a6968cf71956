import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image
from sklearn import metrics

from orchestrator.config.compose import compose
from orchestrator.data.prepare import prepare
from orchestrator.engine.build import build_task
from orchestrator.engine.evaluation import as_tensors
from tests.targets.used import picture, served, trained

MASKS = ["+experiment=images", "data.path=set", "data.target_kind=mask", "model.filters=[6,6]"]
VALUES = np.array([0, 7, 255], np.uint8)


@pytest.fixture
def classes(workdir):
    """Images of 10 by 14 pixels, in which each class has its own colour."""
    classes = np.random.default_rng(0).integers(0, 3, (40, 5, 7)).repeat(2, 1).repeat(2, 2)
    for folder, colours in {"images": np.eye(3, dtype=np.uint8) * 255, "masks": VALUES}.items():
        (workdir / "set" / folder).mkdir(parents=True)
        for index, pixels in enumerate(colours[classes]):
            Image.fromarray(pixels).save(f"set/{folder}/{index:02}.png")
    return classes


def stored(*overrides):
    dataset = prepare(compose([*MASKS, "data.validation_fraction=0", *overrides]).data)
    return dataset.preprocessor.classes, dataset.splits["train"].take(np.arange(40))


@pytest.mark.slow
def test_masks_are_predicted_in_their_own_values_and_scored_as_by_scikit_learn(classes, workdir):
    model, _ = trained(*MASKS, "trainer.batch_size=6", "trainer.epochs=8", "task.flips=[horizontal,vertical]")
    predicted, scores, true = (
        model.predict("set/images")["prediction"],
        model.evaluate("set"),
        VALUES[classes],
    )
    iou = metrics.jaccard_score(true.ravel(), predicted.ravel(), average="macro")
    assert scores["mean_iou"] == pytest.approx(iou) and iou > 0.6
    assert scores["accuracy"] == pytest.approx((true == predicted).mean())
    image = np.asarray(Image.open("set/images/00.png")).tolist()
    np.testing.assert_array_equal(served(model, {"image": [image]}).prediction[0], predicted[0])
    assert "pixels" in picture(workdir, "confusion_matrix.svg")


def test_a_mask_is_resized_with_its_image_and_gains_no_class(classes):
    names, batch = stored("data.image_size=35")
    assert names == ["0", "7", "255"]
    assert (batch["image"].argmax(axis=3) == batch["target"]).mean() > 0.9


def test_a_table_may_name_masks_in_colour_and_a_changed_one_is_read_again(classes):
    paths = [f"set/images/{index:02}.png" for index in range(40)]
    masks = [f"set/masks/{index:02}.png" for index in range(40)]
    pd.DataFrame({"photo": paths, "truth": masks}).to_csv("rows.csv", index=False)
    np.testing.assert_array_equal(stored("data.path=rows.csv", "data.target=truth")[1]["target"], classes)
    for path, mask in zip(paths, masks, strict=True):
        Image.open(path).save(mask)
    names, batch = stored("data.path=rows.csv", "data.target=truth")
    assert names == ["#0000ff", "#00ff00", "#ff0000"]
    np.testing.assert_array_equal(batch["target"], 2 - classes)


def test_flips_move_image_and_mask_together_and_an_ignored_class_counts_nowhere(classes):
    config = compose([*MASKS, "task.flips=[horizontal,vertical]", "task.ignore_class=255"])
    dataset = prepare(config.data)
    batch = as_tensors(dataset.splits["train"].take(np.arange(16)))
    task = build_task(config, dataset.preprocessor, dataset.splits, batch, tf.distribute.get_strategy())
    seen = []
    task.models["model"] = lambda image, training: seen.append(image) or 20 * image * [1, 1, 0]
    measures = task.measure(batch, tf.constant([0, 1]), training=True)
    assert not np.array_equal(seen[0], task.inputs(batch))
    assert measures["accuracy"].total == measures["accuracy"].weight == np.sum(batch["target"] != 2)
    assert task.scores({}, task.measure(batch, tf.constant([0, 1]), training=False))["mean_iou"] == 1


def test_a_layer_that_would_move_the_image_alone_is_refused(classes, cli, workdir):
    (workdir / "flipping.py").write_text(
        "import keras\n"
        "def model(outputs):\n"
        "    return keras.Sequential([keras.layers.RandomFlip(), keras.layers.Conv2D(outputs, 1)])\n"
    )
    done = cli(*MASKS[:-1], "model._target_=flipping.model")
    assert done.returncode == 2
    assert "would leave its mask behind" in done.stderr


@pytest.mark.parametrize(
    ("size", "message"), [((9, 9), "it is 9x9, and its image is 14x10"), (None, "it is missing")]
)
def test_a_bad_mask_is_named_with_its_image(classes, cli, workdir, size, message):
    (workdir / "set/masks/05.png").unlink()
    if size:
        Image.new("L", size).save("set/masks/05.png")
    done = cli("prepare", *MASKS)
    assert done.returncode == 2
    assert "images/05.png" in done.stderr and message in done.stderr
