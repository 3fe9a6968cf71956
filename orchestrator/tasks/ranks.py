"""How highly a first text ranks its own second text among the others of its split.

These are TensorFlow ops, so that they are stored with the run. Keys are hashes of the texts. A text that is
a known positive of the same first text does not count against it, and a tie does.
"""

from typing import NamedTuple

import tensorflow as tf

from orchestrator.tasks.sums import Sum, Tensors

CANDIDATES = 100
_MOST_QUERIES = 10_000
_SCORES_AT_ONCE = 1 << 22


class EmbeddedPairs(NamedTuple):
    """The unit vectors and the keys of pairs of texts."""

    first: tf.Tensor
    second: tf.Tensor
    first_keys: tf.Tensor
    second_keys: tf.Tensor


class Ranking:
    """Positive pairs as unit vectors, in key order, so that the order of the rows changes nothing."""

    def __init__(
        self, first: tf.Tensor, second: tf.Tensor, first_keys: tf.Tensor, second_keys: tf.Tensor
    ) -> None:
        order = tf.argsort(second_keys, stable=True)
        self._first, second, first_keys, second_keys = (
            tf.gather(part, order) for part in (first, second, first_keys, second_keys)
        )
        _, self._query = tf.unique(first_keys, out_idx=tf.int64)
        distinct, self._answer = tf.unique(second_keys, out_idx=tf.int64)
        self._count = tf.size(distinct, tf.int64)
        self._vectors = tf.gather(second, tf.searchsorted(second_keys, distinct))
        self._known = tf.sort(self._query * self._count + self._answer)

    @classmethod
    def of(cls, rows: Tensors) -> "Ranking":
        """Rank the `EmbeddedPairs` that `measure` gave among a split's per-row tensors."""
        return cls(*map(rows.get, EmbeddedPairs._fields))

    def among_candidates(self) -> tf.Tensor:
        """Return each pair's rank among 100 texts: its own, and the next distinct ones in key order."""

        def closeness(candidates: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(self._first * tf.gather(self._vectors, candidates), axis=1)

        own = closeness(self._answer)

        def compare_next(
            offset: tf.Tensor, distractors: tf.Tensor, ranks: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            candidates = (self._answer + offset) % self._count
            is_distractor = ~self._is_known(self._query, candidates) & (distractors < CANDIDATES - 1)
            is_ahead = is_distractor & ~(own > closeness(candidates))
            return (
                offset + 1,
                distractors + tf.cast(is_distractor, tf.int64),
                ranks + tf.cast(is_ahead, tf.int64),
            )

        return tf.while_loop(
            lambda offset, distractors, _: (
                (offset < self._count) & tf.reduce_any(distractors < CANDIDATES - 1)
            ),
            compare_next,
            (tf.constant(1, tf.int64), tf.zeros_like(self._answer), tf.ones_like(self._answer)),
        )[2]

    def among_all(self) -> tf.Tensor:
        """Return the ranks among all distinct second texts, for up to 10,000 pairs that are evenly spread."""
        pairs = tf.size(self._answer, tf.int64)
        taken = tf.minimum(pairs, _MOST_QUERIES)
        chosen = tf.range(taken) * pairs // tf.maximum(taken, 1)
        at_once = tf.maximum(_SCORES_AT_ONCE // tf.maximum(self._count, 1), 1)

        def rank_next(start: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            first, query, answer = (
                tf.gather(part, chosen[start : start + at_once])
                for part in (self._first, self._query, self._answer)
            )
            scores = tf.matmul(first, self._vectors, transpose_b=True)
            own = tf.gather(scores, answer, batch_dims=1)[:, None]
            is_ahead = ~self._is_known(query[:, None], tf.range(self._count)) & ~(own > scores)
            return start + at_once, tf.concat([ranks, 1 + tf.math.count_nonzero(is_ahead, axis=1)], axis=0)

        return tf.while_loop(
            lambda start, _: start < taken,
            rank_next,
            (tf.constant(0, tf.int64), tf.zeros([0], tf.int64)),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
            parallel_iterations=1,
        )[1]

    def _is_known(self, queries: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        pairs = queries * self._count + candidates
        left, right = (
            tf.searchsorted(self._known, tf.reshape(pairs, [-1]), side) for side in ("left", "right")
        )
        return tf.reshape(left != right, tf.shape(pairs))


def rank_scores(ranks: tf.Tensor, suffix: str = "") -> Tensors:
    """Return recall at 1 and 10, and the mean reciprocal rank. Each is 0 where there are no pairs."""
    values = {"recall_at_1": ranks <= 1, "recall_at_10": ranks <= 10, "mrr": 1 / tf.cast(ranks, tf.float32)}
    return {name + suffix: tf.math.divide_no_nan(*Sum.of(each)) for name, each in values.items()}
