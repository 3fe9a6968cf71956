import keras
import numpy as np
import pytest
from keras import layers

import orchestrator
from orchestrator.errors import UserError
from orchestrator.tasks.classification import Classification
from tests.tasks.small_tasks import PIXELS, ROWS, X_MEAN, X_SCALE, X, build

LABELS = np.arange(ROWS) % 3


def after(*first):
    return keras.Sequential([*first, layers.Flatten(), layers.Dense(3)])


class Divides(keras.Model):
    def __init__(self):
        super().__init__()
        self.flip, self.body = layers.RandomFlip(), after()

    def call(self, images):
        return self.body(self.flip(images, training=True) / 255.0)


def normalised(mean, deviation):
    return layers.Normalization(mean=[mean] * 3, variance=[deviation**2] * 3)


MODELS = {
    "plain": (after, 1),
    "rescaling": (lambda: after(layers.Rescaling(1 / 255)), 255),
    "nested": (lambda: after(layers.RandomBrightness(0.1), after(layers.Rescaling(1 / 127.5, -1))), 255),
    "subclassed": (Divides, 255),
    "normalised bytes": (lambda: after(normalised(120.0, 58.0)), 255),
    "normalised from 0 to 1": (lambda: after(normalised(0.45, 0.22)), 1),
    "mean subtracted": (lambda: after(layers.Lambda(keras.applications.resnet.preprocess_input)), 255),
    "scaled up first": (lambda: after(layers.Rescaling(255), layers.Rescaling(1 / 127.5, -1)), 1),
    "after the weights": (lambda: after(layers.Conv2D(2, 1), layers.Rescaling(1 / 255)), 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_images_are_scaled_once(name, capsys):
    make, white = MODELS[name]
    task = Classification()
    batch = build(task, make(), LABELS, images=True)
    assert np.allclose(task.inputs(batch), PIXELS / 255 * white)
    assert task.scaling() == {"image": f"0 to {white}"}
    assert ("task.scale_images" in capsys.readouterr().err) == (white == 255)


@pytest.mark.slow
def test_a_keras_application_gets_bytes():
    backbone = keras.applications.MobileNetV3Small((32, 32, 3), include_top=False, weights=None)
    task = Classification()
    build(task, after(layers.Resizing(32, 32), backbone), LABELS, images=True)
    assert task.scaling() == {"image": "0 to 255"}


def test_an_own_task_gets_bytes_for_a_model_that_scales():
    task = orchestrator.Task()
    batch = build(task, after(keras.Input((6, 6, 3)), layers.Rescaling(1 / 255)), LABELS, images=True)
    assert np.array_equal(task.inputs(batch), PIXELS)


@pytest.mark.parametrize("first", [lambda: layers.Rescaling(1 / 16), lambda: layers.RandomBrightness(0.1)])
def test_the_key_settles_what_a_model_does_not_tell(first):
    with pytest.raises(UserError, match=r"task\.scale_images=false"):
        build(Classification(), after(first()), LABELS, images=True)
    for choice, white in ((True, 1), (False, 255)):
        task = Classification(scale_images=choice)
        batch = build(task, after(first()), LABELS, images=True)
        assert np.allclose(task.inputs(batch), PIXELS / 255 * white)


def test_numbers_are_not_standardised_twice():
    model = after(layers.Normalization(mean=X_MEAN, variance=np.square(X_SCALE)))
    with pytest.raises(UserError, match=r"task\.scale_numbers=false"):
        build(Classification(), model, LABELS)
    task = Classification(scale_numbers=False)
    batch = build(task, model, LABELS)
    assert np.allclose(model.layers[0](task.inputs(batch)), X, atol=1e-4)
    assert task.scaling() == {"numbers": "own units"}


def test_a_normalization_that_was_never_adapted_changes_nothing():
    task = Classification()
    build(task, after(layers.Normalization()), LABELS)
    assert task.scaling() == {"numbers": "standardised"}
