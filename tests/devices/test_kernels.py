from types import SimpleNamespace

import pytest

from orchestrator.devices import kernels


@pytest.mark.parametrize(
    ("units", "users", "recorded", "switch"),
    [
        (["X86_V3"], None, None, "1"),
        (["AVX", "AVX2"], None, None, "1"),
        (["X86_V3"], None, "unrecorded", None),
        (["AVX"], None, None, None),
        (["X86_V3"], None, kernels.EIGEN, "0"),
        (["X86_V3"], "0", None, "0"),
        (["X86_V3"], "0", kernels.ONEDNN, "0"),
    ],
)
def test_the_users_choice_comes_first_then_the_runs_then_onednn(monkeypatch, units, users, recorded, switch):
    environment = {"TF_ENABLE_ONEDNN_OPTS": users} if users else {}
    monkeypatch.setattr(kernels, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(kernels, "sys", SimpleNamespace(platform="linux", modules={}))
    monkeypatch.setattr(kernels, "platform", SimpleNamespace(machine=lambda: "x86_64"))
    monkeypatch.setattr(kernels, "vector_units", lambda: units)
    monkeypatch.setattr(kernels, "_has_chosen", False)
    for known in (None, recorded, None):  # at the launch, with the run's record, and at the import
        kernels.choose_kernels(known)
    assert environment.get("TF_ENABLE_ONEDNN_OPTS") == switch
