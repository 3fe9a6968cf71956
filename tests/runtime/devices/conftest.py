from types import SimpleNamespace

import pynvml
import pytest

from orchestrator.runtime.devices import advice, amd, claims, discovery, nvidia
from orchestrator.runtime.devices.process_state import ProcessState, state

GB = 10**9


class FakeNvml:
    """NVML's calls, over cards given as (name, free gigabytes). With no cards, there is no driver.

    Unlike the stand-in GPU's, these can differ in name and free memory, be lost, or have an old driver.
    """

    NVMLError = pynvml.NVMLError
    nvmlMemory_v2 = pynvml.nvmlMemory_v2

    def __init__(self):
        self.cards = []
        self.cuda = 13000
        self.capability = (8, 9)

    def nvmlInit(self):
        if not self.cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def nvmlShutdown(self):
        pass

    def nvmlSystemGetDriverVersion(self):
        return "470.57"

    def nvmlSystemGetCudaDriverVersion(self):
        return self.cuda

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        if self.cards[index] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return int(uuid[4])

    def nvmlDeviceGetName(self, handle):
        return self.cards[handle][0]

    def nvmlDeviceGetUUID(self, handle):
        return f"GPU-{handle}abc-def"

    def nvmlDeviceGetCudaComputeCapability(self, handle):
        return self.capability

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        free, reserved = self.cards[handle][1] * GB, 0 if version else GB // 2
        return SimpleNamespace(total=24 * GB, free=free, used=24 * GB - free + reserved)

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=70 + handle)


@pytest.fixture
def new_process(monkeypatch):
    """The state of a process that has decided nothing yet."""
    for name, value in vars(ProcessState()).items():
        monkeypatch.setattr(state, name, value)


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    """A machine with no GPU, no mask and no claims, until the test adds cards."""
    fake = FakeNvml()
    monkeypatch.setattr(nvidia, "pynvml", fake)
    monkeypatch.setattr(amd, "SYSTEM_CLASSES", tmp_path / "class")
    monkeypatch.setattr(advice, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(claims, "CLAIMS", tmp_path / "claims")
    monkeypatch.setattr(discovery, "is_installed", lambda package: False)
    for mask in discovery.MASKS:
        monkeypatch.delenv(mask, raising=False)
    return fake


@pytest.fixture
def amd_cards(nvml, tmp_path):
    """A CPU, its built-in graphics, and two discrete cards."""
    nodes = [(0, 0), (8, 100306), (192, 110000), (192, 110000)]
    for number, (simds, target) in enumerate(nodes):
        node = tmp_path / f"class/kfd/kfd/topology/nodes/{number}"
        device = tmp_path / f"class/drm/renderD{127 + number}/device"
        node.mkdir(parents=True)
        device.mkdir(parents=True)
        (node / "properties").write_text(
            f"simd_count {simds}\ngfx_target_version {target}\n"
            f"drm_render_minor {127 + number}\nunique_id {number}\n"
        )
        (device / "mem_info_vram_total").write_text(f"{24 * GB}\n")
        (device / "mem_info_vram_used").write_text(f"{number * GB}\n")
        (device / "gpu_busy_percent").write_text("55\n")
