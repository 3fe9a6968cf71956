"""A card's memory runs out. TensorFlow waits ten seconds for room before it gives up on an allocation."""

from pathlib import Path

import pytest

from tests.gpu.commands import in_one_process
from tests.samples import write_csv

# TensorFlow keeps 225 MB back, and the runs have the other 40.
CARD_MB = 265
SHORT = ["trainer.epochs=null", "trainer.max_steps=2", "trainer.log_every=1"]
# A batch's activations are 16 MB, and a step holds several such tensors.
WIDE = ["+experiment=digits", *SHORT, "model.hidden=[8192]", "model.dropout=0", "trainer.batch_size=512"]
COPIES_TOO_MUCH = """
import numpy as np
import tensorflow as tf

def hook(evaluation):
    tf.constant(np.zeros(10**8, np.float32))
"""
RECURRENT = """
import keras

def model(vocabulary_size, outputs):
    layers = [keras.layers.Embedding(vocabulary_size, 4), keras.layers.LSTM(256), keras.layers.Dense(outputs)]
    return keras.Sequential(layers)
"""


def test_a_step_that_does_not_fit_is_divided_and_running_out_later_is_explained(standin, workdir):
    Path("greedy.py").write_text(COPIES_TOO_MUCH)
    commands = {
        "divided": WIDE,
        "on the cpu": [*WIDE, "device=cpu"],
        "later": ["+experiment=digits", *SHORT, "hooks=[greedy.hook]"],
    }
    divided, on_cpu, later = in_one_process(standin, commands, memory_mb=CARD_MB).values()

    assert "out of device memory; each batch runs as 2 micro-batches" in divided.output
    assert divided.losses == pytest.approx(on_cpu.losses, rel=standin.tolerance)
    assert later.status == 1
    assert "error: The device ran out of memory" in later.output


def test_a_step_is_divided_when_cudnn_has_no_room_for_its_reserve(standin, workdir):
    Path("recurrent.py").write_text(RECURRENT)
    write_csv("rows.csv", [{"text": "a b " * 24 + str(row), "label": row % 2} for row in range(200)])
    command = [
        *["+experiment=text", "data.path=rows.csv", "data.inputs=[text]", "data.target=label", *SHORT],
        *["model._target_=recurrent.model", "trainer.batch_size=160"],
    ]
    [outcome] = in_one_process(standin, {"run": command}, memory_mb=CARD_MB, trust_values=False).values()

    assert "each batch runs as 2 micro-batches" in outcome.output
    assert outcome.run.status == "FINISHED"
