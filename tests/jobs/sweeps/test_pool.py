"""The pool on a real Ray with two logical GPUs. The jobs only report where they ran."""

import os
import time
from dataclasses import replace

import pytest

from orchestrator.errors import RunFailed
from orchestrator.jobs.sweeps import pool as pools
from orchestrator.jobs.sweeps.pool import Died, Pool, PoolJob
from orchestrator.jobs.sweeps.worker import Asked, Ended, Printed
from orchestrator.runtime.cluster.connection import connect
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.placement.trials import Demand, Node

NODES = [Node(2, 2, 10**11)]
CPU = Demand(threads=1, cpus=1, gpus=0, most=None)
ALONE = replace(CPU, most=1)


@pytest.fixture(scope="module")
def ray():
    with environment({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}), connect(cores=2, gpus=2) as module:
        yield module


@pytest.fixture
def pool(ray):
    opened = Pool(ray, lambda: NODES, lambda kernels: None, reserve_cpus=True)
    yield opened
    opened.close()


def drain(pool, jobs, answer=lambda job: None):
    """Each job's news, in the order in which the jobs ended."""
    for number, (demand, function) in enumerate(jobs):
        pool.submit(PoolJob(number, demand, function))
    heard, ended = {}, {}
    while pool.running or pool.waiting:
        for job, news in pool.events():
            heard.setdefault(job.number, []).append(news)
            if isinstance(news, Asked):
                pool.answer(job, answer(job))
            elif isinstance(news, Ended | Died):
                ended[job.number] = heard[job.number]
    return ended


def results(ended):
    return [ended[number][-1].result for number in sorted(ended)]


def test_shares_of_a_gpu_are_packed_and_all_run_at_once(pool):
    arrived = set()

    def wait_for_all(link):
        while link.ask("how many?") < 4:
            time.sleep(0.05)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    half = Demand(threads=1, cpus=0.5, gpus=0.5, most=None)
    ended = drain(pool, [(half, wait_for_all)] * 4, lambda job: arrived.add(job.number) or len(arrived))
    assert sorted(results(ended)) == ["GPU-a", "GPU-a", "GPU-b", "GPU-b"]


def test_a_free_slot_takes_the_next_job_while_a_long_one_runs(pool):
    def long(link):
        while link.ask("are there others?"):
            time.sleep(0.05)

    jobs = [(CPU, long), *[(CPU, lambda link: os.getpid())] * 4]
    ended = drain(pool, jobs, lambda job: pool.waiting or pool.running > 1)
    assert list(ended) == [1, 2, 3, 4, 0]
    assert len(set(results(ended)[1:])) == 1


def test_a_worker_is_replaced_when_it_grows_or_the_device_differs(pool, monkeypatch):
    monkeypatch.setattr(pools, "MOST_GROWTH_BYTES", 50_000_000)

    def grow(link):
        os.kept = b"x" * 80_000_000
        return os.getpid()

    def pid(link):
        return os.getpid()

    jobs = [(ALONE, pid), (ALONE, grow), (ALONE, pid), (replace(ALONE, gpus=1), pid)]
    first, grown, fresh, other = results(drain(pool, jobs))
    assert first == grown
    assert len({grown, fresh, other}) == 3


def test_an_error_a_death_and_printed_lines_reach_the_driver_and_stop_no_other_job(pool):
    jobs = [
        lambda link: 1 / 0,
        lambda link: os._exit(1),
        lambda link: print("10%\r안녕") or os.write(2, b"native\n"),
    ]
    ended = drain(pool, [(ALONE, job) for job in jobs])
    assert "ZeroDivisionError" in ended[0][-1].error
    assert ended[1][-1] == Died("its worker died")
    assert ended[2][1:-1] == [Printed("안녕"), Printed("native")]


def test_workers_that_cannot_start_end_the_sweep(ray, monkeypatch):
    monkeypatch.setattr(pools, "MOST_FAILED_STARTS", 1)
    broken = Pool(ray, lambda: NODES, lambda kernels: __import__("no_such_module"), reserve_cpus=True)
    with pytest.raises(RunFailed, match="no_such_module"):
        drain(broken, [(ALONE, print)])


def test_jobs_that_no_node_is_left_for_do_not_wait_for_ever(pool, monkeypatch):
    monkeypatch.setattr(pools, "PATIENCE_SECONDS", 0)
    with pytest.raises(RunFailed, match="2 cores and 2 GPUs"):
        drain(pool, [(replace(CPU, gpus=4), print)])
