"""A script's runs, threads and child processes draw numbers of their own, which repeat with the seed."""

import json

import pytest

from tests.runs import run_ids, run_info
from tests.workloads.script.launch import command

DRAWS = """
import json, multiprocessing, os, random, sys, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import numpy as np

def fresh(_=None):
    return np.random.default_rng().random()

def reseeded(_):
    np.random.seed()
    return np.random.rand()

def tell(results):
    results.put([fresh(), random.random()])

if __name__ == "__main__":
    drawn = [fresh(), random.random(), np.random.rand()]
    for method in sys.argv[1:]:
        context = multiprocessing.get_context(method)
        results = context.SimpleQueue()
        for _ in range(2):
            context.Process(target=tell, args=[results]).start()
            drawn += results.get()
    with multiprocessing.get_context("fork").Pool(3) as pool:
        drawn += pool.map(fresh, range(6), 1) + pool.map(reseeded, range(6), 1) + [pool.apply(fresh)]
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(2, multiprocessing.get_context("fork"))):
        with executor:
            drawn += executor.map(fresh, range(6))
    by_thread = {}
    threads = [threading.Thread(target=lambda n=n: by_thread.update({n: fresh()})) for n in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    print(json.dumps(drawn + [by_thread[n] for n in range(3)]))
    sys.exit(0 if os.path.isdir("may end") else 3)
"""


def drawn_by(folder, *arguments):
    done = command(folder, *arguments)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_every_thread_child_and_task_draws_its_own_numbers_and_the_same_after_a_failure(workdir):
    (workdir / "draws.py").write_text(DRAWS)
    first = drawn_by(workdir, "run", "draws.py", "fork", "spawn")
    assert len(set(first)) == len(first) == 39
    assert drawn_by(workdir, "run", "draws.py", "fork", "spawn") == first
    assert len(run_ids()) == 1


@pytest.mark.slow
def test_a_new_run_has_a_fresh_seed_that_is_shown_and_repeats_it(workdir):
    (workdir / "draws.py").write_text(DRAWS)
    unfinished = drawn_by(workdir, "run", "draws.py")
    seed = run_info(run_ids()[0]).params["seed"]
    (workdir / "may end").mkdir()
    assert not set(drawn_by(workdir, "run", "seed=0", "draws.py")) & set(unfinished)
    resumed = command(workdir, "resume", "draws-1")
    assert json.loads(resumed.stdout) == unfinished
    assert f"with seed={seed}" in resumed.stderr
    assert not set(drawn_by(workdir, "run", "draws.py")) & set(unfinished)
    assert drawn_by(workdir, "run", f"seed={seed}", "draws.py") == unfinished


@pytest.mark.slow
def test_a_script_that_seeds_itself_ends_the_same_in_every_run(workdir):
    (workdir / "seeded.py").write_text("""
import keras, numpy as np
for _ in range(2):
    keras.utils.set_random_seed(5)
    x = np.random.rand(64, 3)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    print(model.fit(x, x.sum(axis=1), batch_size=8, verbose=0).history)
""")
    histories = [line for _ in range(2) for line in command(workdir, "run", "seeded.py").stdout.splitlines()]
    assert len(histories) == 4
    assert len(set(histories)) == 1


def test_a_forked_child_that_leaves_the_script_ends_with_its_status_and_not_the_run(workdir):
    (workdir / "forks.py").write_text("""
import os, sys
for leave in (lambda: sys.exit(4), lambda: 1 / 0, lambda: None):
    child = os.fork()
    if child == 0:
        leave()
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
""")
    done = command(workdir, "run", "forks.py")
    assert (done.returncode, done.stdout.split()) == (0, ["4", "1", "0"])
    assert done.stderr.count("Finished forks-1") == 1
