"""A script's masks count within the cards that its run was given."""

import multiprocessing
import os
import subprocess

import pytest

from orchestrator.compat.process_environment import real_variables
from orchestrator.config.placement import DeviceSettings
from orchestrator.runtime.devices import discovery
from orchestrator.runtime.devices.device import reserve_device
from orchestrator.runtime.devices.in_use import physical_cards

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
SECOND = "GPU-1abc-def"
FOURTH = "GPU-3abc-def"
BOTH = DeviceSettings("multi_gpu", select="[1,3]")


@pytest.fixture(autouse=True)
def four_cards(nvml, new_process, monkeypatch):
    nvml.cards = [("RTX 3060", 10), ("RTX 4090", 10), ("RTX 3060", 10), ("RTX 4090", 10)]
    for name in (*discovery.MASKS, ORDER):
        monkeypatch.setenv(name, "")  # so that what a test writes is undone
        monkeypatch.delenv(name)


def real(name=MASK):
    return real_variables([name]).get(name)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("0", SECOND),
        ("1", FOURTH),
        ("1, 0", f"{FOURTH},{SECOND}"),
        ("3", FOURTH),
        ("2,0", f"{FOURTH},{SECOND}"),
        ("0,1,2,3", f"{SECOND},{FOURTH}"),
        ("GPU-3", FOURTH),
        ("GPU-0abc-def", SECOND),
        ("1,-1,0", FOURTH),
        ("-1", "-1"),
        ("", "-1"),
    ],
)
def test_a_mask_counts_within_the_runs_cards_and_reads_back_as_written(written, expected):
    with reserve_device(BOTH):
        os.environ[MASK] = written
        assert (real(), os.environ[MASK]) == (expected, written)
    assert real() is None


def test_every_way_to_write_the_mask_is_confined_and_another_card_is_pointed_out(capsys):
    with reserve_device(DeviceSettings(select="3")):
        for write in (os.putenv, os.environ.setdefault, lambda name, value: os.environ.update({name: value})):
            write(MASK, "2")
            assert real() == FOURTH
        del os.environ[MASK]
        assert real() == FOURTH
        os.environ[ORDER] = "PCI_BUS_ID"
        assert real(ORDER) is None
    assert capsys.readouterr().err.count("its run has 1 GPU. That now stands for GPU 3") == 1


def test_a_run_on_the_cpu_stays_there():
    with reserve_device(DeviceSettings("cpu")):
        os.environ[MASK] = "0"
        assert real() == "-1"


def test_a_run_that_was_given_no_card_chooses_as_under_python():
    with reserve_device(DeviceSettings()):
        os.environ[MASK] = "2"
        assert real() == "2"


def test_a_slurm_job_keeps_to_its_cards(monkeypatch):
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "2,3", MASK: "2,3"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with reserve_device(DeviceSettings()):
        os.environ[MASK] = "0"
        assert real() == "2"


@pytest.mark.parametrize("name", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", MASK])
def test_each_of_amds_masks_is_confined(amd_cards, monkeypatch, name):
    monkeypatch.setattr(discovery, "is_installed", lambda package: package == "tensorflow-rocm")
    with reserve_device(DeviceSettings(select="2")):
        os.environ[name] = "0"
        assert real_variables(discovery.MASKS) == {MASK: "2", "HIP_VISIBLE_DEVICES": "2"}


@pytest.mark.parametrize("close_fds", [True, False])  # the second starts the child by posix_spawn
def test_a_child_process_gets_the_real_mask(close_fds):
    def seen(env):
        command = ["/bin/sh", "-c", f"echo ${MASK}"]
        return subprocess.check_output(command, env=env, close_fds=close_fds, text=True).strip()

    with reserve_device(BOTH):
        os.environ[MASK] = "1"
        assert seen(None) == seen(os.environ) == FOURTH
        assert seen({**os.environ, MASK: "0"}) == SECOND
        assert seen({}) == f"{SECOND},{FOURTH}"


def choose_second_card():
    os.environ[MASK] = "1"
    return real()


@pytest.mark.slow
def test_a_spawned_child_that_chooses_a_card_is_confined_too():
    with reserve_device(BOTH), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(choose_second_card) == FOURTH


def test_cards_are_recognised_where_cuda_puts_the_quicker_model_first():
    names = ["RTX 4090", "RTX 4090", "RTX 3060", "RTX 3060"]
    assert [card.identity[4] for card in physical_cards(names, {})] == ["1", "3", "0", "2"]
    assert [card.identity for card in physical_cards(names[:1], {MASK: "0"})] == [SECOND]
