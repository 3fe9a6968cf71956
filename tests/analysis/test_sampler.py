import subprocess
import sys

# Each look has garbage that holds a `threading.local`, as a TensorFlow graph does, and a collection that is
# due at a later allocation than the last time. So one of them falls while the stacks are read.
LOOKS_WITH_A_COLLECTION_DUE = """
import gc, itertools, threading, time
from orchestrator.analysis.sampler import Sampler

looks = itertools.count()
enough = threading.Event()

def make_garbage():
    gc.collect()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    number = next(looks)
    if number == 100:
        enough.set()
    gc.set_threshold(gc.get_count()[0] + number % 5)

def nap():
    time.sleep(0.0005)

def work():
    while not enough.is_set():
        nap()

gc.freeze()
with Sampler(0.002, make_garbage) as sampler:
    work()
assert any(sample.stack for sample in sampler.seconds())
assert gc.isenabled()
"""


def test_a_collection_that_falls_into_a_look_does_not_freeze_the_process():
    subprocess.run([sys.executable, "-c", LOOKS_WITH_A_COLLECTION_DUE], timeout=60, check=True)
