import itertools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from orchestrator.data.build import job, passes
from orchestrator.data.columns.text import train_tokenizer
from orchestrator.data.read.formats import data_file
from orchestrator.runtime.cluster.connection import connect
from tests.data.preparing import csv_text, prepared, refusal, store_bytes, write
from tests.runtime.cluster.nodes import two_nodes

STEP = """
import os, pathlib
def step(batch):
    pathlib.Path({folder!r}, f"{{os.getpid()}}.pid").touch()
    return batch
"""
SETTINGS = {"target": "y", "transform": "mine.step"}


@pytest.fixture
def project(workdir, monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 20_000)
    write("mine.py", STEP.format(folder=str(workdir)))
    lines = [(index / 3, f"문장 {index % 997} of many", "ab"[index % 2]) for index in range(3000)]
    write("a.csv", csv_text([("x", "t", "y"), *lines]))


def other_processes():
    return {int(path.stem) for path in Path().glob("*.pid")} - {os.getpid()}


@pytest.mark.slow
def test_ray_gives_the_bytes_and_the_errors_of_one_process(project, monkeypatch):
    alone = prepared("a.csv", cache_dir="alone", **SETTINGS)
    assert not other_processes()
    with connect(cores=2):
        assert store_bytes(prepared("a.csv", workers=2, **SETTINGS)) == store_bytes(alone)
        assert other_processes()
        assert "b.dat is a damaged Parquet file" in refusal(write("b.dat", "PAR1"), workers=2, target="y")
        write("b.csv", Path("a.csv").read_bytes() + b"1,2\n")
        assert "b.csv, line 3002: expected 3 fields" in refusal("b.csv", workers=2, target="y")


@pytest.mark.slow
def test_work_that_turns_out_long_moves_to_ray_on_the_way(project, monkeypatch):
    alone = prepared("a.csv", cache_dir="alone", **SETTINGS)
    monkeypatch.setattr(job, "SECONDS_WORTH_RAY", 0)
    monkeypatch.setattr(job, "usable_cores", lambda: 2)
    assert store_bytes(prepared("a.csv", workers=None, **SETTINGS)) == store_bytes(alone)
    assert other_processes()


@pytest.mark.slow
@pytest.mark.parametrize("seconds_worth_ray", [1000, 0])
def test_much_text_starts_ray_during_the_first_pass_and_gives_the_same_bytes(
    project, monkeypatch, seconds_worth_ray
):
    alone = prepared("a.csv", cache_dir="alone", target="y")
    split_rows, threads = passes.split_rows, []

    def watched(*arguments, **options):
        threads.append(threading.current_thread())
        monkeypatch.setattr(job, "SECONDS_WORTH_RAY", seconds_worth_ray)
        return split_rows(*arguments, **options)

    def train_once_ray_is_up(*arguments):
        assert sys.modules["ray"].is_initialized()
        return train_tokenizer(*arguments)

    monkeypatch.setattr(job, "SECONDS_WORTH_RAY", 1000)
    monkeypatch.setattr(job, "usable_cores", lambda: 2)
    monkeypatch.setattr(passes, "TEXTS_WORTH_RAY", 3000)
    monkeypatch.setattr(passes, "split_rows", watched)
    monkeypatch.setattr("orchestrator.data.build.fit.train_tokenizer", train_once_ray_is_up)
    assert store_bytes(prepared("a.csv", workers=None, target="y")) == store_bytes(alone)
    assert threads[0] is not threading.main_thread()


def test_a_failure_while_ray_starts_ends_the_first_pass_too(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    with job.Workers(1, None, []) as workers:
        monkeypatch.setattr(workers, "_connect", interrupted)
        endless = workers.map(abs, itertools.repeat((1,)), 0)
        with pytest.raises(KeyboardInterrupt):
            workers.start_during(lambda: sum(endless))


def test_small_and_cached_data_import_neither_ray_nor_tensorflow():
    script = (
        "import sys; from orchestrator.cli.main import dispatch\n"
        "assert [dispatch(['prepare', '+experiment=digits']) for _ in range(2)] == [0, 0]\n"
        "assert not {'ray', 'tensorflow', 'mlflow', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc for a path that differs between nodes")
def test_a_cluster_prepares_with_the_users_step_and_is_refused_without_shared_storage(
    project, monkeypatch, cli_process
):
    alone = prepared("a.csv", cache_dir="alone", validation_fraction=0.2, **SETTINGS)
    with two_nodes(monkeypatch) as (address, _):
        command = ["prepare", "--json", "+experiment=table", "data.path=a.csv", "data.target=y"]
        command += ["data.transform=mine.step", f"ray.address={address}"]
        refused = cli_process(*command, "data.cache_dir=/proc/self/cwd/cache")
        assert refused.returncode == 2 and "does not see /proc/self/cwd/cache" in refused.stderr
        assert not other_processes()
        store = Path(json.loads(cli_process(*command).stdout)["store"])
    assert (store / "1.values").read_bytes() == store_bytes(alone)["1.values"] and other_processes()
