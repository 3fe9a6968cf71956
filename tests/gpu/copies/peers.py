"""The built-in models as a user would write them for `fit`: Keras's own layers, on fixed shapes.

Where a task does more than Keras offers, such as ranking a batch's pairs, its peer goes without.
"""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from tests.gpu.copies.counting import BATCH_SIZE, MOST_STEPS, Counts, count_fit

ROWS = BATCH_SIZE * MOST_STEPS
WIDTH = 8
LENGTH = 6
VOCABULARY = 20
CLASSES = 3

NUMBERS = np.ones((ROWS, 3), np.float32)
IMAGES = np.ones((ROWS, 8, 8, 1), np.float32)
TOKENS = np.ones((ROWS, LENGTH), np.int32)
LABELS = np.ones(ROWS, np.int32)
SCORES = np.ones(ROWS, np.float32)
IS_REAL_TOKEN = np.ones((ROWS, LENGTH), np.float32)


@dataclass(frozen=True)
class Peer:
    model: keras.Model
    x: Any
    y: Any
    loss: Any
    metrics: list[str] | None = None
    sample_weight: np.ndarray | None = None

    def count(self, uses_xla: bool) -> Counts:
        self.model.compile("adam", self.loss, metrics=self.metrics, jit_compile=uses_xla)
        return count_fit(self._train)

    def _train(self, steps: int) -> None:
        def first_rows(values):
            return None if values is None else values[: steps * BATCH_SIZE]

        x, y, weights = keras.tree.map_structure(first_rows, (self.x, self.y, self.sample_weight))
        self.model.fit(x, y, BATCH_SIZE, sample_weight=weights, verbose=0)


def table() -> Peer:
    return Peer(_perceptron(CLASSES), NUMBERS, LABELS, _cross_entropy(), ["accuracy"])


def regression() -> Peer:
    return Peer(_perceptron(1), NUMBERS, SCORES, "mse", ["mae"])


def labels() -> Peer:
    return Peer(_perceptron(3), NUMBERS, NUMBERS, keras.losses.BinaryCrossentropy(from_logits=True))


def array() -> Peer:
    return Peer(_perceptron(3), NUMBERS, NUMBERS, "mse", ["mae"])


def several() -> Peer:
    numbers = keras.Input(NUMBERS.shape[1:])
    hidden = numbers
    for layer in _hidden_layers():
        hidden = layer(hidden)
    model = keras.Model(numbers, [layers.Dense(CLASSES)(hidden), layers.Dense(1)(hidden)])
    return Peer(model, NUMBERS, [LABELS, SCORES], [_cross_entropy(), "mse"])


def images() -> Peer:
    model = keras.Sequential([keras.Input(IMAGES.shape[1:])])
    for _ in range(2):
        model.add(layers.Conv2D(WIDTH, 3, padding="same", activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    for layer in (layers.Dropout(0.25), layers.Dense(WIDTH, "relu"), layers.Dropout(0.25)):
        model.add(layer)
    model.add(layers.Dense(CLASSES))
    return Peer(model, IMAGES, LABELS, _cross_entropy(), ["accuracy"])


def mask() -> Peer:
    def convolved(values):
        for _ in range(2):
            values = layers.Conv2D(WIDTH, 3, padding="same", activation="relu")(values)
        return values

    pixels = keras.Input(IMAGES.shape[1:])
    fine = convolved(pixels)
    coarse = convolved(layers.MaxPooling2D()(fine))
    joined = convolved(layers.concatenate([layers.UpSampling2D()(coarse), fine]))
    model = keras.Model(pixels, layers.Conv2D(CLASSES, 1)(joined))
    return Peer(model, IMAGES, IMAGES[..., 0].astype(np.uint8), _cross_entropy(), ["accuracy"])


def text() -> Peer:
    model = _text_encoder()
    model.add(layers.Dense(CLASSES))
    return Peer(model, TOKENS, LABELS, _cross_entropy(), ["accuracy"])


def tags() -> Peer:
    tokens = _token_input()
    values = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for dilation in (1, 1, 2, 4):
        normed = layers.Dropout(0.2)(layers.LayerNormalization()(values))
        values += layers.Conv1D(WIDTH, 3, padding="same", dilation_rate=dilation, activation="relu")(normed)
    model = keras.Model(tokens, layers.Dense(CLASSES)(layers.Dropout(0.2)(values)))
    return Peer(model, TOKENS, TOKENS, _cross_entropy(), ["accuracy"], IS_REAL_TOKEN)


def pairs() -> Peer:
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return Peer(_two_towers(), [TOKENS, TOKENS], SCORES, loss, ["accuracy"])


def similarity() -> Peer:
    return Peer(_two_towers(), [TOKENS, TOKENS], SCORES, "mse")


def gru() -> Peer:
    return _recurrent(layers.GRU, has_attention=False)


def lstm_attention() -> Peer:
    return _recurrent(layers.LSTM, has_attention=True)


def transformer() -> Peer:
    source = _token_input()
    given = _token_input()
    embedding = layers.Embedding(VOCABULARY, WIDTH)
    memory = layers.Dropout(0.1)(embedding(source))
    for _ in range(2):
        memory = _fed_forward(_attended(memory))
    memory = layers.LayerNormalization()(memory)
    values = layers.Dropout(0.1)(embedding(given))
    for _ in range(2):
        values = _fed_forward(_attended(_attended(values, use_causal_mask=True), memory))
    return _seq2seq(source, given, layers.LayerNormalization()(values))


def text_transformer() -> Peer:
    tokens = _token_input()
    values = layers.Dropout(0.1)(layers.LayerNormalization()(layers.Embedding(VOCABULARY, WIDTH)(tokens)))
    pooled = layers.GlobalAveragePooling1D()(_fed_forward(_attended(values)))
    model = keras.Model(tokens, layers.Dense(CLASSES)(layers.Dropout(0.1)(pooled)))
    return Peer(model, TOKENS, LABELS, _cross_entropy(), ["accuracy"])


def _attended(values, memory=None, **options):
    normed = layers.LayerNormalization()(values)
    attention = layers.MultiHeadAttention(2, WIDTH // 2)
    mixed = attention(normed, normed if memory is None else memory, **options)
    return values + layers.Dropout(0.1)(mixed)


def _fed_forward(values):
    expanded = layers.Dense(WIDTH, "relu")(layers.LayerNormalization()(values))
    return values + layers.Dropout(0.1)(layers.Dense(WIDTH)(expanded))


def _recurrent(kind: type, has_attention: bool) -> Peer:
    source = _token_input()
    given = _token_input()
    embedding = layers.Embedding(VOCABULARY, WIDTH)
    encoder = kind(WIDTH, return_sequences=True, return_state=True)
    memory, *state = encoder(layers.Dropout(0.2)(embedding(source)))
    outputs = kind(WIDTH, return_sequences=True)(layers.Dropout(0.2)(embedding(given)), initial_state=state)
    if has_attention:
        outputs = layers.concatenate([outputs, layers.Attention()([outputs, memory])])
    return _seq2seq(source, given, layers.Dense(WIDTH)(layers.Dropout(0.2)(outputs)))


def _seq2seq(source, given, features) -> Peer:
    model = keras.Model([source, given], layers.Dense(VOCABULARY)(features))
    return Peer(model, [TOKENS, TOKENS], TOKENS, _cross_entropy(), sample_weight=IS_REAL_TOKEN)


def _two_towers() -> keras.Model:
    texts = [_token_input(), _token_input()]
    encoder = _text_encoder()
    cosine = layers.Dot(axes=1, normalize=True)([encoder(tokens) for tokens in texts])
    return keras.Model(texts, layers.Dense(1)(cosine))


def _text_encoder() -> keras.Sequential:
    embedding = layers.Embedding(VOCABULARY, WIDTH)
    return keras.Sequential([_token_input(), embedding, layers.GlobalAveragePooling1D(), layers.Dropout(0.1)])


def _perceptron(outputs: int) -> keras.Model:
    return keras.Sequential([keras.Input(NUMBERS.shape[1:]), *_hidden_layers(), layers.Dense(outputs)])


def _hidden_layers() -> list[keras.Layer]:
    return [
        layers.Dense(WIDTH, "relu"),
        layers.Dropout(0.1),
        layers.Dense(WIDTH, "relu"),
        layers.Dropout(0.1),
    ]


def _token_input():
    return keras.Input([LENGTH], dtype="int32")


def _cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
