"""Scores over a whole split of pairs, as TensorFlow ops so that they are stored with the run."""

import tensorflow as tf

CANDIDATES = 100


def spearman(predicted: tf.Tensor, true: tf.Tensor) -> tf.Tensor:
    """Equal values share their mean rank. It is 0 where either side is constant."""

    def centred_ranks(values: tf.Tensor) -> tf.Tensor:
        ordered = tf.sort(values)
        bounds = [tf.cast(tf.searchsorted(ordered, values, side), tf.float64) for side in ("left", "right")]
        ranks = bounds[0] + bounds[1]
        return tf.math.l2_normalize(ranks - tf.reduce_mean(ranks))

    return tf.reduce_sum(centred_ranks(predicted) * centred_ranks(true))


def recall_at_1(
    first: tf.Tensor, second: tf.Tensor, first_keys: tf.Tensor, second_keys: tf.Tensor
) -> tf.Tensor:
    """The share of positive pairs whose second text is nearer to the first than 99 other second texts are.

    Keys are hashes of the texts. The rivals are the distinct texts that follow the true one in the order of
    their keys, whatever the order of the rows. A known positive is no rival, and a tie is a miss.
    """
    order = tf.argsort(second_keys, stable=True)
    first, second, first_keys, second_keys = (
        tf.gather(part, order) for part in (first, second, first_keys, second_keys)
    )
    _, asker = tf.unique(first_keys, out_idx=tf.int64)
    distinct, answer = tf.unique(second_keys, out_idx=tf.int64)
    count = tf.size(distinct, tf.int64)
    vectors = tf.gather(second, tf.searchsorted(second_keys, distinct))
    known = tf.sort(asker * count + answer)

    def closeness(candidates: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(first * tf.gather(vectors, candidates), axis=1)

    own = closeness(answer)

    def meet_next(offset: tf.Tensor, rivals: tf.Tensor, leads: tf.Tensor) -> tuple[tf.Tensor, ...]:
        candidates = (answer + offset) % count
        pairs = asker * count + candidates
        is_rival = tf.searchsorted(known, pairs, "left") == tf.searchsorted(known, pairs, "right")
        is_rival &= rivals < CANDIDATES - 1
        return (
            offset + 1,
            rivals + tf.cast(is_rival, tf.int64),
            leads & (~is_rival | (own > closeness(candidates))),
        )

    _, _, leads = tf.while_loop(
        lambda offset, rivals, _: (offset < count) & tf.reduce_any(rivals < CANDIDATES - 1),
        meet_next,
        (tf.constant(1, tf.int64), tf.zeros_like(answer), tf.ones_like(answer, tf.bool)),
    )
    return tf.math.divide_no_nan(
        tf.reduce_sum(tf.cast(leads, tf.float32)), tf.cast(tf.size(leads), tf.float32)
    )
