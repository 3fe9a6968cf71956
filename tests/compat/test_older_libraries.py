"""What differs between the releases that we allow gives the same results. `make test-versions` has others."""

import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.compat.chardet import guess_with_old_chardet
from orchestrator.compat.psutil import own_tcp_connections

KOREAN = "오늘은 날씨가 맑아서 친구와 함께 공원에 나가 오래 걸었습니다 저녁에는 집에서 책을 읽었습니다"


@pytest.mark.slow
def test_tf_random_draws_what_it_does_in_fit_also_after_a_short_batch(workdir):
    def weights_after(fit):
        keras.utils.set_random_seed(5)
        noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(2,))
        model = keras.Sequential([keras.Input([2]), noise, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        fit(model, np.ones((11, 2)), np.ones(11), batch_size=4, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[0]

    theirs = weights_after(keras.Model.fit)
    np.testing.assert_allclose(weights_after(orchestrator.fit), theirs, atol=1e-5)


def test_this_process_finds_its_own_listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        found = {(each.fd, each.laddr.port) for each in own_tcp_connections()}
        assert (listener.fileno(), listener.getsockname()[1]) in found


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (KOREAN, "cp949"),
        ("예 아니요", "cp949"),
        ("晴れ 雨", "cp932"),
        ("да нет", "cp1251"),
        ("café naïve", "cp1252"),
        ("güzel değil", "cp1254"),
        ("x,y\n1,é\n", "utf-16"),
    ],
)
def test_a_guess_reads_the_text_as_it_was_written_or_is_not_made(text, encoding):
    guess = guess_with_old_chardet(text.encode(encoding))
    assert guess is None or text.encode(encoding).decode(guess) == text


def test_utf8_is_recognised_however_short_it_is_and_wherever_it_is_cut():
    assert guess_with_old_chardet("é".encode()) == "utf-8"
    assert guess_with_old_chardet(KOREAN.encode()[:-1]) == "utf-8"


def test_a_guess_is_one_of_the_candidates():
    assert guess_with_old_chardet(KOREAN.encode("cp949"), ["utf-8", "utf-16"]) is None
