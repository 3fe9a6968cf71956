"""Every built-in task, with a copy of each step run as a follower would run it."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.engine.sharding.team import Alone
from orchestrator.engine.workers import startup
from orchestrator.engine.workers.portable import PortableFunction, pickled, variable_values
from tests.gpu.tasks import TASKS, WITH_CUDNN, write_task_files

STEPS = TASKS | WITH_CUDNN


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    write_task_files(folder)
    return folder


class Shadowed(Alone):
    """Its copy gets variables only when a follower would."""

    compared = 0

    def __init__(self, shards):
        super().__init__(shards)
        self.variables = {}

    def read(self, reader, request):
        content, buffers = pickled(reader, lambda *_: True)
        return super().read(pickle.loads(content, buffers=buffers), request)

    def send_variables(self, function):
        self.variables |= {key: tf.Variable(value) for key, value in variable_values(function)}

    def call(self, function, shares, *arguments):
        copy = PortableFunction.of(function).loaded(self.variables)(tf.nest.flatten((shares.own, *arguments)))
        results = super().call(function, shares, *arguments)
        np.testing.assert_equal(copy, [result.numpy() for result in tf.nest.flatten(results)])
        Shadowed.compared += 1
        return results


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_follower_computes_what_the_chief_does(folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(startup, "Alone", Shadowed)
    monkeypatch.setattr(Shadowed, "compared", 0)
    short = ["trainer.batch_size=6", "trainer.max_steps=3", "trainer.eval_every=2", "trainer.shards=2"]
    assert orchestrator.train([*STEPS[name], *short]).steps == 3
    assert Shadowed.compared >= 4
