"""The stand-in and its fixtures keep the promises on which the other tests rely."""

import pytest

ADD_ON_SECOND_CARD = """
import tensorflow as tf

with tf.device("GPU:1"):
    print("sum", int(tf.reduce_sum(tf.constant([1.0, 2.0]) * 2)), flush=True)
    tf.function(lambda x: x * x + 1, jit_compile=True)(tf.ones(8))
"""


def test_xla_compiles_but_a_test_that_trusts_its_values_fails(standin, tmp_path):
    running = standin.start("-c", ADD_ON_SECOND_CARD, cwd=tmp_path, cards=2)

    with pytest.raises(pytest.fail.Exception, match="did not compute"):
        running.wait()

    assert running.process.returncode == 0
    assert "sum 6" in (running.folder / "stdout").read_text()
