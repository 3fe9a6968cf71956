import dataclasses
import json

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from orchestrator.compat.keras_hub import import_keras_hub
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.presets.layouts import read_preset
from orchestrator.errors import UserError
from orchestrator.models.pretrained.model import EncoderSetup, pretrained
from orchestrator.models.pretrained.operations import dropped
from tests.tiny_encoders import TOKENS, image_vector, own_ids, text_encoder, token_vectors

TEXTS = ["a pear 7", "", "가개 노누 and a longer text"]


def model_of(folder, packs=True, trained=None, **arguments):
    preset = dataclasses.replace(read_preset(str(folder)), trained_tokens=trained)
    return pretrained(str(folder), EncoderSetup(preset, packs=packs), **arguments)


def ids_of(model, texts):
    column = TextColumn("text", model.preset.length, tokenizer=model.preset.tokenizer)
    return tf.constant(column.encode(pa.array(texts)).values.padded(np.arange(len(texts)), None))


def test_tokens_without_padding_give_the_vectors_and_gradients_of_keras_hubs_own_blocks(tmp_path):
    folder, results = text_encoder(tmp_path, layers=2), []
    for packs in (True, False):
        model = model_of(folder, packs, dropout=0.0)
        with tf.GradientTape() as tape:
            vectors = model(ids_of(model, TEXTS), training=True)
            loss = tf.reduce_sum(tf.sin(vectors * np.arange(16)))
        results.append([vectors, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-3)


def test_with_dropout_the_gradient_is_still_the_slope_of_the_loss(bert):
    model = model_of(bert, dropout=0.3)
    ids, kernel = ids_of(model, TEXTS), model.encoder.embeddings_layer_norm.gamma
    start = [variable.numpy() for variable in model.variables]

    def loss_and_gradient(step):
        for variable, values in zip(model.variables, start, strict=True):  # the seeds too
            variable.assign(values)
        kernel.assign_add(step)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(ids, training=True) * np.arange(16))
        return float(loss), tape.gradient(loss, kernel).numpy()

    _, gradient = loss_and_gradient(np.zeros(16))
    step = gradient / np.linalg.norm(gradient) * 0.01
    (below, _), (above, _) = map(loss_and_gradient, (-step, step))
    assert gradient @ step == pytest.approx((above - below) / 2, rel=1e-3)


def test_only_the_rows_of_trained_tokens_can_change(bert):
    trained = sorted(set(own_ids("pear")))
    whole, some = (model_of(bert, trained=each, dropout=0.0) for each in (None, trained))
    gradients = []
    for model in (whole, some):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(ids_of(model, TEXTS), training=True)))
        (variable,) = model.encoder.token_embedding.trainable_weights
        gradients.append(tf.convert_to_tensor(tape.gradient(loss, variable)).numpy())
    assert gradients[1].any()
    np.testing.assert_allclose(gradients[1], gradients[0][trained], atol=1e-6)


@pytest.mark.parametrize(
    ("told", "chosen", "pool"),
    [("cls_token", None, lambda rows: rows[0]), ("cls_token", "max", lambda rows: rows.max(0))],
)
def test_the_pooling_is_the_publishers_unless_chosen(tmp_path, told, chosen, pool):
    model = model_of(text_encoder(tmp_path, pooling=told), pooling=chosen)
    expected = [pool(token_vectors(tmp_path, [0, *own_ids(text), 2])) for text in TEXTS]
    np.testing.assert_allclose(model(ids_of(model, TEXTS)), expected, atol=1e-5)


def test_two_texts_are_read_as_one_sequence_of_two_segments(bert):
    model, expected = model_of(bert), []
    for first, second in zip(TEXTS, TEXTS[::-1], strict=True):
        ids = [0, *own_ids(first), 2], [*own_ids(second), 2]
        expected.append(token_vectors(bert, ids[0] + ids[1], [0] * len(ids[0]) + [1] * len(ids[1])).mean(0))
    inputs = {"text_0": ids_of(model, TEXTS), "text_1": ids_of(model, TEXTS[::-1])}
    np.testing.assert_allclose(model(inputs), expected, atol=1e-5)


def test_images_are_normalised_as_the_publisher_says(vit):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    expected = [image_vector(vit, image) for image in pixels]
    np.testing.assert_allclose(model_of(vit)(tf.constant(pixels)), expected, atol=1e-5)


def test_dropout_drops_its_share_keeps_the_mean_and_draws_anew():
    layer = keras.layers.Dropout(0.25, seed=0)
    first, second = (dropped(layer, tf.ones([301, 333]), True).numpy() for _ in range(2))
    assert ((first == 0).mean(), first.mean()) == pytest.approx((0.25, 1), abs=0.01)
    assert (first != second).any()


def test_a_folder_that_keras_hub_saved_gives_its_ids_and_vectors_and_may_name_no_object(tmp_path):
    models = import_keras_hub().models
    backbone = models.DistilBertBackbone(len(TOKENS) + 1, 1, 2, 8, 16, max_sequence_length=32)
    tokenizer = models.DistilBertTokenizer(vocabulary=[*TOKENS, "[MASK]"], lowercase=True)
    for part in (backbone, tokenizer):
        part.save_to_preset(str(tmp_path))
    ids = np.array([[0, *np.asarray(tokenizer("A pear, 가개!")), 2]])
    expected = np.mean(backbone({"token_ids": ids, "padding_mask": np.ones_like(ids)}), axis=1)
    model = model_of(tmp_path)
    np.testing.assert_allclose(model(ids_of(model, ["A pear, 가개!"])), expected, atol=1e-5)

    config = json.loads((tmp_path / "config.json").read_text())
    config["config"]["dropout"] = {"module": "mine", "class_name": "Dropout", "config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="its code is never run"):
        read_preset(str(tmp_path))


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"do not fit its config.json: there is no 'encoder\.layer\.1"):
        model_of(text_encoder(tmp_path, num_hidden_layers=2))
