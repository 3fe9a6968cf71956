"""Discovery and sampling against NVIDIA's own tools, on a real card. None of this needs TensorFlow."""

import json
import os
import subprocess
import sys
import uuid

import pytest

from orchestrator.runtime.devices import claims, discovery, nvidia
from orchestrator.runtime.devices.advice import why_no_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not nvidia.cards(), reason="there is no NVIDIA GPU")]

LIST_CUDA_DEVICES = """
import ctypes, json
cuda, count, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    identity = ctypes.create_string_buffer(16)
    cuda.cuDeviceGetUuid(identity, index)
    found.append(identity.raw.hex())
print(json.dumps(found))
"""
FILL_A_GIGABYTE_UNTIL_KILLED = """
import ctypes
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(10**9)) == 0
for count in range(10**9):
    cuda.cuMemsetD8_v2(memory, 1, ctypes.c_size_t(10**9))
    cuda.cuCtxSynchronize()
    if count == 5000:
        print("busy", flush=True)
"""


def seen_by_cuda(mask):
    listed = subprocess.check_output([sys.executable, "-c", LIST_CUDA_DEVICES], env=os.environ | mask)
    return [f"GPU-{uuid.UUID(digits)}" for digits in json.loads(listed)]


def smi(fields):
    table = subprocess.check_output(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"])
    return [line.split(", ") for line in table.decode().splitlines()]


def test_cards_and_driver_agree_with_nvidia_smi():
    assert smi("uuid,name,memory.total,driver_version") == [
        [card.identity, card.name, str(card.total_bytes >> 20), nvidia.driver().version]
        for card in nvidia.cards()
    ]


BY_INDEX = ["0", " 0", "00", "+0", "0gpu", "0,", "0,0", "0,-1", "-1,0", "0,99", "99,0", "", "-1", "all"]
BY_UUID = ["{uuid}", "{uuid:.12}", "{uuid},{uuid}", "{uuid},0", "0,{uuid}", "GPU-", "GPU-nothing"]


@pytest.mark.parametrize("mask", BY_INDEX + BY_UUID)
def test_a_mask_leaves_the_cards_that_it_leaves_to_cuda(monkeypatch, mask):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask.format(uuid=nvidia.cards()[0].identity))
    assert [gpu.identity for gpu in discovery.visible_gpus()] == seen_by_cuda({})


def test_our_masks_give_cuda_the_chosen_card_or_none():
    for gpu in discovery.visible_gpus():
        assert seen_by_cuda(discovery.mask_for([gpu])) == [gpu.identity]
    assert seen_by_cuda(discovery.mask_for([])) == []


def test_the_memory_in_use_agrees_with_nvidia_smi():
    for card, [megabytes] in zip(nvidia.cards(), smi("memory.used"), strict=True):
        assert nvidia.usage(card).used_bytes >> 20 == pytest.approx(int(megabytes), abs=64)


def test_usage_follows_a_process_that_loads_the_card():
    with claims.claim(discovery.visible_gpus(), least=1, most=1) as [gpu]:
        before = nvidia.usage(gpu)
        command = [sys.executable, "-c", FILL_A_GIGABYTE_UNTIL_KILLED]
        with subprocess.Popen(
            command, env=os.environ | discovery.mask_for([gpu]), stdout=subprocess.PIPE
        ) as load:
            started = load.stdout.readline()
            during = nvidia.usage(gpu)
            load.kill()
    assert started == b"busy\n"
    assert during.busy_percent > 50
    assert during.used_bytes - before.used_bytes >= 10**9


def test_a_card_that_tensorflow_misses_is_explained(monkeypatch):
    assert "not built for CUDA" in why_no_gpu({}).cause
    assert "could not load the CUDA libraries" in why_no_gpu({"is_cuda_build": True, "cuda_version": 9}).cause
    assert "runs CUDA up to" in why_no_gpu({"is_cuda_build": True, "cuda_version": 99}).cause
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "hides every GPU" in why_no_gpu({"is_cuda_build": True}).cause
