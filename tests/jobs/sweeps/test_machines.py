import os
from contextlib import contextmanager

import pytest

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices import claims, discovery
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.probe import Probe
from orchestrator.runtime.placement import machines, trials

CARDS = [Gpu("CUDA", index, "A100", f"GPU-{index}", f"GPU-{index}") for index in range(4)]


@pytest.fixture(autouse=True)
def _four_cards(monkeypatch, tmp_path):
    """In place of Ray, a sweep gets the mask and the count that Ray would start with."""

    @contextmanager
    def connect(cores, gpus, stays_here):
        yield os.environ.get("CUDA_VISIBLE_DEVICES"), gpus

    monkeypatch.setattr(machines, "connect", connect)
    monkeypatch.setattr(trials, "usable_memory", lambda: 10**11)
    monkeypatch.setattr(trials, "probe_tensorflow", lambda: Probe(gpus=["A100"] * 4))
    monkeypatch.setattr(discovery, "visible_gpus", lambda: CARDS)
    monkeypatch.setattr(discovery, "all_cards", lambda: CARDS)
    monkeypatch.setattr(claims, "CLAIMS", tmp_path)


def test_sweeps_claim_only_the_cards_that_they_can_fill_and_take_different_ones():
    with (
        trials.this_machine([DeviceSettings(gpus=0.25)], trials=4, parallel=None) as packed,
        trials.this_machine([DeviceSettings("cpu"), DeviceSettings("gpu")], trials=9, parallel=1) as in_turn,
        trials.this_machine([DeviceSettings("multi_gpu")], trials=9, parallel=None) as mirrored,
    ):
        assert (packed.ray, in_turn.ray, mirrored.ray) == (("GPU-0", 1), ("GPU-1", 1), ("GPU-2,GPU-3", 2))


def test_cards_that_tensorflow_cannot_use_are_not_planned_with(monkeypatch, capsys):
    monkeypatch.setattr(trials, "probe_tensorflow", Probe)
    with trials.this_machine([DeviceSettings()], trials=9, parallel=None) as found:
        assert found.local.gpus == 0
    assert "trials train on the CPU" in capsys.readouterr().err
    with (
        pytest.raises(UserError, match="needs a GPU"),
        trials.this_machine([DeviceSettings("gpu")], 9, None),
    ):
        pass
