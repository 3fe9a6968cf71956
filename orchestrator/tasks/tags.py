"""Predict a tag for each word, and score whole entities."""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.integers import widened
from orchestrator.tasks.model_graph import logits_of, sums_to_one
from orchestrator.tasks.one_model import OneModel
from orchestrator.tasks.sums import Measures, Sum, Tensors
from orchestrator.tasks.thresholds import f1_scores
from orchestrator.terminal import note

_OUTSIDE = ("O", "o", "-")
_MARKED = (
    re.compile(r"(?P<mark>[BIESLU])(?:[-_](?P<type>.+))?", re.IGNORECASE),
    re.compile(r"(?P<type>.+)[-_](?P<mark>[BIESLU])"),
)


class Tagging(OneModel):
    """A task of tags.

    The model gives logits for each subword. Only those at a word's first subword are trained and used.
    """

    target_kind = "tags"
    main_metric = "f1"
    higher_is_better = applies_weights = True

    def build(self, setup: TaskSetup) -> None:
        output = self.build_model(setup)
        shape = (setup.example[TARGET].shape[1], self.target.outputs)
        self.require_shape(output, shape, "a number for each subword and tag", "Or use model=tagger.")
        assert setup.preprocessor.tokenizer is not None
        self._is_distribution = sums_to_one(output)
        self._word_starts = setup.preprocessor.tokenizer.word_starts.astype(np.int32)
        self._entities = Entities(setup.preprocessor.classes)
        if self._entities.are_single_words:
            note("The tags mark no spans, as B-PER, I-PER and O do, so each word counts as an entity.")

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        logits = self._logits(batch, training)
        is_word = batch[TARGET] > 0
        true = tf.maximum(batch[TARGET] - 1, 0)
        losses = self.weighted(tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits), batch)
        predicted = tf.argmax(logits, axis=2, output_type=tf.int32)
        is_right = widened(predicted) == widened(true)
        measures = {"loss": Sum.of(losses, is_word), "accuracy": Sum.of(is_right, is_word)}
        if training:
            return measures
        words = {
            "predicted": predicted,
            "true": true,
            "first": tf.cumsum(tf.cast(is_word, tf.int32), axis=1) == 1,
        }
        return measures | {name: tf.boolean_mask(values, is_word) for name, values in words.items()}

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        return means | f1_scores(*self._entities.counts(rows["predicted"], rows["true"], rows["first"]))

    def predict(self, batch: Tensors) -> Tensors:
        tags = tf.argmax(self._logits(batch, training=False), axis=2, output_type=tf.int32)
        return {"tags": (tags + 1) * tf.gather(self._word_starts, self.inputs(batch))}

    def _logits(self, batch: Tensors, training: bool) -> tf.Tensor:
        return logits_of(self._model_output(batch, training), self._is_distribution)


class Entities:
    """The spans in a sentence's tags, read as conlleval does: an I- tag that continues nothing starts an
    entity.

    Tags may be in IOB, BIOES or BILOU, with the mark before or after the type. Beside an O, a tag without a
    mark counts as I-. Where there is neither an O nor a B-, as with parts of speech, each word is an entity.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        parts = [_mark_and_type(tag) for tag in tags]
        self.are_single_words = "O" not in tags and not any(mark == "B" for mark, _ in parts)
        if self.are_single_words:
            parts = [("S", tag) for tag in tags]
        types = sorted({name for _, name in parts})
        self._types = np.array([-1 if mark == "O" else types.index(name) for mark, name in parts], np.int32)
        self._begins = np.array([mark in "BSU" for mark, _ in parts])
        self._ends = np.array([mark in "ESLU" for mark, _ in parts])

    def counts(self, predicted: tf.Tensor, true: tf.Tensor, first: tf.Tensor) -> list[tf.Tensor]:
        """Count the entities that are right, predicted and true.

        The words of all sentences come in one row.
        """
        found, found_span = self._spans(predicted, first)
        wanted, wanted_span = self._spans(true, first)
        right = found & wanted & tf.reduce_all(found_span == wanted_span, axis=0)
        return [tf.reduce_sum(tf.cast(marks, tf.float32)) for marks in (right, found, wanted)]

    def _spans(self, tags: tf.Tensor, first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return where an entity ends, and for each word the type and the start of the span that it is in."""
        types = tf.gather(self._types, tags)
        follows_end = tf.roll(tf.gather(self._ends, tags), 1, 0)
        starts = first | tf.gather(self._begins, tags) | follows_end | (types != tf.roll(types, 1, 0))
        places = tf.cast(tf.where(starts)[:, 0], tf.int32)
        start_of = tf.gather(places, tf.cumsum(tf.cast(starts, tf.int32)) - 1)
        return tf.roll(starts, -1, 0) & (types >= 0), tf.stack([types, start_of])


def _mark_and_type(tag: str) -> tuple[str, str]:
    if tag in _OUTSIDE:
        return "O", ""
    for pattern in _MARKED:
        if match := pattern.fullmatch(tag):
            return match["mark"].upper(), match["type"] or ""
    return "I", tag
