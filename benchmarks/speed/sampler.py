"""Measure the stack sampler's own CPU time, as a share of the time that it watches.

    python -m benchmarks sampler

The sampler holds the GIL only while it runs, so this share also bounds how long it can hold up training.
The first seconds, which this measures, are the dearest: samples grow rarer as a run goes on.
"""

import argparse
import threading
import time

import psutil

from orchestrator.analysis.sampler import Sampler
from orchestrator.analysis.watch import SAMPLE_EVERY_S
from orchestrator.runtime.devices.quiet import import_tensorflow

SECONDS = 10


def main(_options: argparse.Namespace) -> None:
    import_tensorflow()
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(units) for units in (128, 64, 10))])
    x = tf.ones((4096, 64))
    for name, step in {"compiled step": tf.function(model), "eager step, with deep stacks": model}.items():
        step(x)
        with Sampler(SAMPLE_EVERY_S):
            start = time.perf_counter()
            while time.perf_counter() - start < SECONDS:
                step(x)
            share = _sampler_cpu_seconds() / (time.perf_counter() - start)
        print(f"{name}: {share:.2%}")


def _sampler_cpu_seconds() -> float:
    (sampler,) = [thread for thread in threading.enumerate() if thread.name == "stack-sampler"]
    if hasattr(time, "pthread_getcpuclockid"):
        return time.clock_gettime(time.pthread_getcpuclockid(sampler.ident))
    (times,) = [thread for thread in psutil.Process().threads() if thread.id == sampler.native_id]
    return times.user_time + times.system_time
