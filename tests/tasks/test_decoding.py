import itertools

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.data.fields import END, PAD, START, UNKNOWN
from orchestrator.tasks.seq2seq import beam_search

A, B = 4, 5


def search(tables, beam, longest=4):
    """Each row has a table of the next token's probabilities given the last."""
    log_tables = tf.math.log(tf.constant(np.array(tables), tf.float32) + 1e-20)

    def step(tokens, rows):
        return tf.gather_nd(log_tables, tf.stack([rows, tokens[:, 0]], axis=1)), rows

    tokens, scores = beam_search(step, tf.range(len(tables)), len(tables), beam, longest)
    return [[token for token in row if token != PAD] for row in tokens.numpy().tolist()], scores.numpy()


def table(rows):
    probabilities = np.full((6, 6), 1 / 6)
    for last, following in rows.items():
        probabilities[last] = [following.get(token, 0) for token in range(6)]
    return probabilities


def test_a_beam_finds_the_likelier_reply_that_greedy_decoding_misses():
    trap = table({START: {A: 0.6, B: 0.4}, A: {END: 0.4, A: 0.3, B: 0.3}, B: {END: 1}})
    short = table({START: {END: 1}})
    assert search([trap, short], beam=1) == ([[A], []], pytest.approx(np.log([0.24, 1])))
    assert search([short, trap], beam=2) == ([[], [B]], pytest.approx(np.log([1, 0.4])))


def test_a_wide_beam_equals_trying_every_reply():
    tables = np.random.default_rng(0).dirichlet(np.ones(6), (10, 6))

    def mean_log_probability(probabilities, reply):
        tokens = [START, *reply, END][:4]
        return np.mean([np.log(probabilities[pair]) for pair in itertools.pairwise(tokens)])

    replies = [list(reply) for length in range(4) for reply in itertools.product((A, B), repeat=length)]
    expected = [max(replies, key=lambda reply: mean_log_probability(each, reply)) for each in tables]
    assert search(tables, beam=len(replies), longest=3)[0] == expected


def test_a_reply_holds_no_special_token_and_ends_at_the_limit():
    likes_specials = dict.fromkeys((PAD, UNKNOWN, START), 0.3) | {A: 0.1}
    assert search([table({START: likes_specials, A: likes_specials})], beam=1, longest=3)[0] == [[A, A, A]]
