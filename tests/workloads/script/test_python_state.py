"""State that callbacks keep in Python comes back from a checkpoint file, in place and with no pickle."""

import argparse
import collections
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pandas as pd
import tensorflow as tf

from orchestrator.engine.python_state.changes import PythonState
from orchestrator.store.checkpoints.file import Checkpoint, read_checkpoint, write_checkpoint

CALLS = 0


@dataclass
class Best:
    epoch: int
    weights: list


class Tracker:
    def __init__(self, shared):
        self.shared, self.recent, self.fixed = shared, collections.deque(maxlen=2), np.zeros(5_000_000)
        self.generators = np.random.default_rng(0), random.Random(0)
        self.variable, self.counts = tf.Variable(1.0), collections.Counter()

    def update(self, epoch):
        global CALLS
        CALLS += 1
        self.shared["loss"].append(np.float32(epoch / 3))
        self.recent.append((epoch, self.generators[0].random(), self.generators[1].random()))
        self.variable.assign_add(1.0)
        self.counts["가", epoch] += 1
        self.best = Best(epoch, [np.full(2, epoch), tf.constant(["글"])])


def started():
    global CALLS
    CALLS, losses, total = 0, [], 0

    def add(amount):
        nonlocal total
        total += amount
        return total

    tracker = Tracker({"loss": losses})
    return tracker, add, losses, PythonState({"tracker": tracker, "add": add})


def test_attributes_closures_globals_and_generators_are_restored_in_place(tmp_path):
    def outcome():
        tracker.update(3)
        return repr([CALLS, losses, tracker.recent, tracker.counts, tracker.variable.numpy(), add(1)])

    tracker, add, losses, state = started()
    tracker.update(1), tracker.update(2), add(5)
    write_checkpoint(tmp_path / "saved.npz", Checkpoint(0, {}, {}, state.changes()))
    expected = outcome()
    assert (tmp_path / "saved.npz").stat().st_size < 100_000  # what has not changed is not stored

    tracker, add, losses, state = started()
    assert state.restore(read_checkpoint(tmp_path / "saved.npz").progress) == []
    assert (tracker.best.epoch, tracker.best.weights[1].numpy()[0].decode()) == (2, "글")
    assert outcome() == expected


def test_what_has_changed_here_but_had_not_there_is_undone():
    tracker, _, losses, state = started()
    nothing = state.changes()
    losses.append(1.0)
    assert state.restore(nothing) == []
    assert tracker.shared == {"loss": []}


def test_a_namespace_and_a_file_being_written_are_restored(tmp_path):
    def started():
        roots = {"log": (tmp_path / "log").open("w"), "args": argparse.Namespace(best=0)}
        return *roots.values(), PythonState(roots)

    log, args, state = started()
    args.best = log.write("첫째\n")
    changes = state.changes()
    log.write("after the checkpoint\n")
    log.close()
    log, args, state = started()
    assert state.restore(changes) == []
    log.write("둘째\n")
    log.close()
    assert ((tmp_path / "log").read_text(), args.best) == ("첫째\n둘째\n", 3)


def test_iterators_shuffled_datasets_and_large_dataframes_that_change_are_named_as_lost():
    rows, frame = tf.data.Dataset.range(9), pd.DataFrame({"id": range(30_000)})
    roots = {"count": itertools.count(), "rows": rows, "shuffled": rows.shuffle(9).batch(2), "frame": frame}
    state = PythonState(roots | {"unchanged": frame.copy()})
    frame["id"] += 1
    assert state.changes()["lost"] == ["count", "shuffled", "frame"]
