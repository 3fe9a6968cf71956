"""Beam search as one loop in the graph. A beam of one is greedy decoding."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import END, PAD, START, UNKNOWN

Step = Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]]
_NEVER = -1e30


def beam_search(
    step: Step, state: Any, rows: tf.Tensor, beam: tf.Tensor | int, longest: tf.Tensor | int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's reply, padded and without END, and its log-probability.

    `step(tokens [n, 1], state)` gives the next logits [n, vocabulary] and the next state. Of the replies in
    a final beam, the one with the best log-probability for each token wins, or the shortest always would.
    """
    first_slots = tf.range(rows) * beam
    # An axis that starts empty is a cache, and grows.
    shapes = tf.nest.map_structure(
        lambda part: tf.TensorShape([None, *(size or None for size in part.shape[1:])]), state
    )

    def pick(structure: Any, slots: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda part: tf.gather(part, slots), structure)

    def advance(tokens: tf.Tensor, scores: tf.Tensor, ended: tf.Tensor, state: Any) -> tuple:
        logits, new_state = step(tokens[:, -1:], state)
        size = tf.shape(logits)[1]
        ids = tf.range(size)
        is_word = (ids != PAD) & (ids != UNKNOWN) & (ids != START)
        gains = tf.where(is_word, tf.nn.log_softmax(logits), _NEVER)
        gains = tf.where(ended[:, None], tf.where(ids == PAD, 0.0, _NEVER), gains)
        scores, choices = tf.math.top_k(tf.reshape(scores[:, None] + gains, [rows, beam * size]), beam)
        parents = tf.reshape(first_slots[:, None] + choices // size, [-1])
        chosen = tf.reshape(choices % size, [-1])
        tokens = tf.concat([tf.gather(tokens, parents), chosen[:, None]], axis=1)
        parts = map(tf.ensure_shape, tf.nest.flatten(pick(new_state, parents)), tf.nest.flatten(shapes))
        ended = (chosen == END) | (chosen == PAD)
        return tokens, tf.reshape(scores, [-1]), ended, tf.nest.pack_sequence_as(state, list(parts))

    slots = tf.range(rows * beam)
    tokens, scores, _, _ = tf.while_loop(
        lambda tokens, _scores, ended, _state: (tf.shape(tokens)[1] <= longest) & ~tf.reduce_all(ended),
        advance,
        (
            tf.fill([rows * beam, 1], START),
            tf.where(slots % beam == 0, 0.0, _NEVER),  # a row's copies start alike, so only one counts
            tf.zeros_like(slots, tf.bool),
            pick(state, slots // beam),
        ),
        (tf.TensorShape([None, None]), tf.TensorShape([None]), tf.TensorShape([None]), shapes),
    )
    tokens = tokens[:, 1:]
    per_token = scores / tf.reduce_sum(tf.cast(tokens != PAD, tf.float32), axis=1)
    best = first_slots + tf.argmax(tf.reshape(per_token, [rows, beam]), axis=1, output_type=tf.int32)
    return tf.gather(tf.where(tokens == END, PAD, tokens), best), tf.gather(scores, best)
