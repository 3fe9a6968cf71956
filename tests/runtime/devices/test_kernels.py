import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.runtime.devices import cpu, process_state
from orchestrator.runtime.devices.process_state import ONEDNN, ProcessState


def on_linux_with(monkeypatch, units):
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(cpu, "platform", SimpleNamespace(machine=lambda: "x86_64"))
    monkeypatch.setattr(cpu, "vector_units", lambda: units)


@pytest.mark.parametrize(
    ("units", "users", "recorded", "switch"),
    [
        (["X86_V3"], None, None, "1"),
        (["AVX", "AVX2"], None, None, "1"),
        (["X86_V3"], None, "unrecorded", None),
        (["AVX"], None, None, None),
        (["X86_V3"], None, "Eigen without YNNPACK", "0"),
        (["X86_V3"], "0", None, "0"),
        (["X86_V3"], "0", ONEDNN, "0"),
    ],
)
def test_the_users_choice_comes_first_then_the_runs_then_onednn(monkeypatch, units, users, recorded, switch):
    environment = {"TF_ENABLE_ONEDNN_OPTS": users} if users else {}
    monkeypatch.setattr(process_state, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(process_state, "sys", SimpleNamespace(modules={}))
    on_linux_with(monkeypatch, units)
    state = ProcessState()
    for known in (None, recorded, None):  # at the launch, with the run's record, and at the import
        state.choose_kernels(known)
    assert environment.get("TF_ENABLE_ONEDNN_OPTS") == switch


@pytest.mark.parametrize(
    ("units", "recorded", "is_without"),
    [
        (["X86_V3"], None, True),
        (["X86_V3", "X86_V4"], None, False),
        (["AVX2", "AVX512F"], "oneDNN without YNNPACK", True),
        (["X86_V3"], "oneDNN", False),
    ],
)
def test_a_new_run_goes_without_ynnpack_only_below_avx512(monkeypatch, units, recorded, is_without):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    on_linux_with(monkeypatch, units)
    state = ProcessState(recorded_kernels=recorded)
    state.choose_xla_kernels(mock.Mock(__version__="2.22.0"))
    assert state.is_without_ynnpack == is_without


_REPORTS_XLAS_KERNELS = """
import os, sys
from orchestrator.config.placement import DeviceSettings
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.device import use_device
runtime.state.choose_kernels(sys.argv[1])
with use_device(DeviceSettings("cpu")):
    import tensorflow as tf
    product = tf.function(lambda left, right: left @ right, autograph=False, jit_compile=True)
    matrices = tf.ones([32, 512]), tf.ones([512, 512])
    compiled = product.experimental_get_compiler_ir(*matrices)("optimized_hlo")
print(runtime.kernels_in_use(), "ynn_fusion" in compiled, "XLA_FLAGS" in os.environ, sep=",")
"""


@pytest.mark.slow
@pytest.mark.skipif(not cpu.is_linux_with_avx2(), reason="the kernels are TensorFlow's own choice here")
@pytest.mark.parametrize(("recorded", "uses_ynnpack"), [("oneDNN without YNNPACK", False), ("Eigen", True)])
def test_the_kernels_on_record_are_those_that_really_run(recorded, uses_ynnpack):
    unset = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "XLA_"))}
    command = [sys.executable, "-c", _REPORTS_XLAS_KERNELS, recorded]
    done = subprocess.run(command, capture_output=True, text=True, env=unset, check=True)
    assert done.stdout.strip() == f"{recorded},{uses_ynnpack},False"
