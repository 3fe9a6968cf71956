import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.analysis import findings, watch
from orchestrator.analysis.findings import read_diagnosis
from orchestrator.analysis.watch import RunDiagnoser
from orchestrator.runtime.clock import TimeLedger

STEP = tf.function(lambda x: x @ x)


@pytest.fixture(autouse=True)
def short_runs_count(monkeypatch):
    monkeypatch.setattr(findings, "THRESHOLDS", dict.fromkeys(findings.THRESHOLDS, (0.3, 0.2)))
    monkeypatch.setattr(watch, "SAMPLE_EVERY_S", 0.01)
    monkeypatch.setattr(watch, "FIRST_LOOK_AFTER_S", 0.5)


def one_hot():
    return [[1 if row == column else 0 for column in range(1000)] for row in range(500)]


def read_slowly():
    time.sleep(0.1)


def rounds(seconds=1.0):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield


def train(ledger, gather, step=STEP, size=8):
    """The shape of the real loop: another thread gathers the next batch while this one computes."""
    x = tf.ones((size, size))
    with ledger.phase("compile"):
        step(x)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(gather)
        for _ in rounds():
            with ledger.phase("input"):
                coming.result()
            coming = pool.submit(gather)
            with ledger.phase("compute"):
                step(x)


def watched(loop, *arguments, **options):
    ledger = TimeLedger()
    with RunDiagnoser(ledger) as run_watch:
        loop(ledger, *arguments, **options)
    return run_watch


@pytest.mark.parametrize(("gather", "kind"), [(one_hot, "python"), (read_slowly, "input")])
def test_waiting_for_the_input_thread_is_charged_to_its_line(gather, kind):
    first = watched(train, gather).findings()[0]

    assert (first.kind, first.function) == (kind, gather.__name__)
    assert first.line == gather.__code__.co_firstlineno + 1


def test_input_work_that_hides_behind_the_step_is_no_finding():
    def loop(ledger):
        with ThreadPoolExecutor(1) as pool, ledger.phase("compute"):
            x, gathering = tf.ones((300, 300)), [pool.submit(read_slowly) for _ in range(10)]
            while not gathering[-1].done():
                STEP(x)

    assert watched(loop).findings() == []


def test_early_findings_come_once_and_are_saved_with_the_times(tmp_path):
    run_watch = watched(train, one_hot)

    assert [finding.function for finding in run_watch.early_findings()] == ["one_hot"]
    assert run_watch.early_findings() == []
    saved = run_watch.save(tmp_path)
    diagnosis = read_diagnosis(tmp_path / "diagnosis.json")
    assert diagnosis.findings == saved
    assert saved[0].function == "one_hot"
    assert diagnosis.seconds["input"] > diagnosis.seconds["compute"]


def test_a_py_function_in_the_step_is_named_even_when_it_is_cheap():
    def negate(x):
        return np.negative(x)

    step = tf.function(lambda x: tf.numpy_function(negate, [x], tf.float32))
    run_watch = RunDiagnoser(TimeLedger(), step.get_concrete_function(tf.ones(1)))

    assert [(finding.kind, finding.function) for finding in run_watch.findings()] == [
        ("py_function", "negate")
    ]


@pytest.mark.parametrize(("traces", "kinds"), [(12, []), (200, ["retracing"])])
def test_compiling_is_waste_only_beyond_a_trace_for_each_length_bucket(traces, kinds):
    def loop(ledger):
        for _ in range(traces):
            with ledger.phase("compile"):
                time.sleep(0.6 / traces)

    assert [finding.kind for finding in watched(loop).findings()] == kinds


def test_an_unused_gpu_is_a_finding():
    run_watch = RunDiagnoser(TimeLedger(), idle_gpus=["RTX 4090"])

    (finding,) = run_watch.findings()
    assert finding.kind == "idle_gpu"
    assert "RTX 4090" in finding.message


def test_watching_leaves_the_interpreter_as_it_was():
    before = sys.getswitchinterval(), random.getstate()
    watched(lambda ledger: time.sleep(0.1))

    assert (sys.getswitchinterval(), random.getstate()) == before
    assert "stack-sampler" not in [thread.name for thread in threading.enumerate()]
