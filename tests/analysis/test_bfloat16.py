import keras
import pytest
import tensorflow as tf

from orchestrator.analysis import bfloat16


@pytest.mark.parametrize(
    ("flags", "layer", "steps", "is_suggested"),
    [
        ("avx512f avx512_bf16", lambda: keras.layers.Conv2D(2, 3), 5000, True),
        ("amx_bf16", lambda: keras.layers.Conv2D(2, 3), 5000, True),
        ("avx512f", lambda: keras.layers.Conv2D(2, 3), 5000, False),
        ("avx512_bf16", lambda: keras.layers.Conv2D(2, 3), 50, False),
        ("avx512_bf16", lambda: keras.layers.Conv2D(2, 3, dtype="mixed_bfloat16"), 5000, False),
        ("avx512_bf16", lambda: keras.layers.Dense(2), 5000, False),
    ],
)
def test_bfloat16_is_suggested_only_where_it_helps(tmp_path, monkeypatch, flags, layer, steps, is_suggested):
    (tmp_path / "cpuinfo").write_text(f"flags : sse {flags}\n")
    monkeypatch.setattr(bfloat16, "CPU_INFO", tmp_path / "cpuinfo")
    step = tf.function(layer(), autograph=False).get_concrete_function(tf.TensorSpec([1, 8, 8, 1]))
    assert bool(bfloat16.bfloat16_hint(step, steps, "this")) == is_suggested
