import re

import pytest

from orchestrator.runtime.devices import advice
from orchestrator.runtime.devices.advice import why_no_gpu

CUDA_BUILD = {"is_cuda_build": True, "cuda_version": "12.5.1"}


@pytest.fixture(autouse=True)
def linux(monkeypatch, nvml):
    monkeypatch.setattr(advice.sys, "platform", "linux")


def test_a_machine_with_no_gpu_has_nothing_to_mend():
    assert not why_no_gpu(CUDA_BUILD).has_gpu


def test_a_driver_too_old_for_the_build_is_named_with_both_versions(nvml):
    nvml.cards, nvml.cuda = [("A100", 20)], 11040
    assert "470.57 runs CUDA up to 11.4, and this TensorFlow was built for CUDA 12.5.1" in str(
        why_no_gpu(CUDA_BUILD)
    )


def test_a_build_without_cuda_is_named(nvml):
    nvml.cards = [("A100", 20)]
    assert "not built for CUDA" in why_no_gpu({"is_cuda_build": False}).cause


def test_a_card_without_a_driver_is_found_on_the_bus():
    card = advice.PCI_DEVICES / "0000"
    card.mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    (card / "vendor").write_text("0x10de\n")
    assert "driver does not answer" in why_no_gpu(CUDA_BUILD).cause


def test_a_mask_that_hides_every_card_is_named(nvml, monkeypatch):
    nvml.cards = [("A100", 20)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES=3 hides every GPU" in why_no_gpu(CUDA_BUILD).cause


def test_an_amd_card_needs_the_rocm_build(amd_cards):
    assert "tensorflow-rocm" in why_no_gpu(CUDA_BUILD).fix


@pytest.mark.parametrize(("system", "words"), [("darwin", "tensorflow-metal"), ("win32", "WSL2")])
def test_other_systems_get_their_own_advice(monkeypatch, system, words):
    monkeypatch.setattr(advice.sys, "platform", system)
    monkeypatch.setattr(advice.platform, "machine", lambda: "arm64")
    assert words in str(why_no_gpu({}))


def test_the_cuda_version_is_found_when_the_build_information_lacks_it(nvml):
    if advice.cuda_version({}) is None:
        pytest.skip("this TensorFlow has no CUDA extra")
    nvml.cards, nvml.cuda = [("A100", 20)], 10020
    assert re.search(r"built for CUDA 1\d\.\d", why_no_gpu({"is_cuda_build": True}).cause)
