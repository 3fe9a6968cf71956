"""cuDNN gives zeros after a row's end, and Keras refuses to give it a wholly masked row."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.config.compose import compose
from orchestrator.data.fields import TARGET
from orchestrator.data.prepare import prepare
from orchestrator.engine.build import build_task, fresh_keras
from orchestrator.engine.cudnn import masks_as_on_a_cpu
from orchestrator.engine.evaluation import as_tensors
from tests.runtime.devices.imitation import imitate_cudnn
from tests.samples import OVERRIDES, write_samples

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")  # Keras's RNNs do

VALUES = tf.constant(np.random.default_rng(0).normal(size=(3, 4, 2)), tf.float32)
MASK = tf.sequence_mask([4, 2, 0])


def outputs_and_gradients(compute, variables):
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(compute())
        total = sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)
    return [*outputs, *map(tf.convert_to_tensor, tape.gradient(total, variables))]


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_keras_alone_differs_under_cudnn(monkeypatch):
    layer = keras.layers.GRU(3, return_sequences=True)
    on_cpu = layer(VALUES[:2], mask=MASK[:2]).numpy()
    imitate_cudnn(monkeypatch)
    assert on_cpu[1, 2:].all()
    assert_alike([layer(VALUES[:2], mask=MASK[:2])], [on_cpu * MASK[:2, :, None].numpy()])
    with pytest.raises(tf.errors.InvalidArgumentError, match="cuDNN"):
        tf.function(lambda mask: layer(VALUES, mask=mask), autograph=False)(MASK)


@pytest.mark.parametrize("kind", [keras.layers.GRU, keras.layers.LSTM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sequences": True},
        {"return_sequences": True, "go_backwards": True},
        {"return_sequences": True, "zero_output_for_mask": True},
    ],
)
def test_a_masked_layer_gives_the_cpus_outputs_states_and_gradients(monkeypatch, kind, options):
    layer = kind(3, return_state=True, **options)
    layer.build(VALUES.shape)
    start = [tf.fill([3, 3], 0.5)] * (2 if kind is keras.layers.LSTM else 1)

    def results():
        return outputs_and_gradients(lambda: layer(VALUES, start, mask=MASK), layer.trainable_variables)

    expected, calls = results(), imitate_cudnn(monkeypatch)
    with masks_as_on_a_cpu():
        assert_alike(results(), expected)
    assert calls


class Masked(keras.Model):
    """A user's text classifier, which reads the last position."""

    def __init__(self, vocabulary_size, outputs):
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary_size, 4, mask_zero=True)
        self.recurrent = keras.layers.GRU(4, return_sequences=True)
        self.head = keras.layers.Dense(outputs)

    def call(self, tokens):
        return self.head(self.recurrent(self.embedding(tokens))[:, -1])


OWN = ["+experiment=text", "data.path=rows.csv", "data.inputs=[answer]", "data.target=grade"]


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param([*OVERRIDES["chatbot"], "model=lstm_attention"], id="built in", marks=pytest.mark.slow),
        pytest.param([*OWN, f"model._target_={__name__}.Masked"], id="own"),
    ],
)
def test_a_task_has_the_cpus_loss_and_gradients_with_an_empty_sentence(workdir, monkeypatch, overrides):
    write_samples(workdir)
    config = compose(overrides)
    dataset = prepare(config.data)
    rows = {name: np.array(values) for name, values in dataset.splits["train"].take(np.arange(3)).items()}
    for name, values in rows.items():
        if values.ndim == 2:
            values[0 if name == TARGET else 1], values[2, 1:] = 0, 0
    batch = as_tensors(rows)
    task = build_task(config, dataset.preprocessor, dataset.splits, batch, tf.distribute.get_strategy())

    def results(batch):
        def loss():
            return task.measure(batch, tf.zeros([2], tf.int32), False)["loss"]

        return outputs_and_gradients(loss, task.model.trainable_variables)

    expected, calls = results(batch), imitate_cudnn(monkeypatch)
    with fresh_keras(config):
        assert_alike(tf.function(results, autograph=False)(batch), expected)
    assert calls
    assert all(np.isfinite(values).all() for values in expected)
