import subprocess
import sys
from contextlib import ExitStack

import pytest

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices import amd, budget, claims, discovery

THREE = [("RTX 3060", 10), ("RTX 4090", 22), ("RTX 4090", 15)]


def one(gpus, share=1.0):
    return claims.claim(gpus, least=1, most=1, share=share)


@pytest.mark.parametrize(
    ("mask", "free"),
    [
        ("2,0", [15, 10]),
        ("GPU-1ab", [22]),
        ("", []),
        ("-1", []),
        ("1,7,0", [22]),
        ("GPU-", []),
        (" 1, 2", [22, 15]),
        ("+1,2gpu", [22, 15]),
        ("1,2,1", []),
        ("1,GPU-1", [22]),
    ],
)
def test_the_cuda_mask_is_read_as_the_driver_reads_it(nvml, monkeypatch, mask, free):
    nvml.cards = THREE
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [gpu.free_bytes // 10**9 for gpu in discovery.visible_gpus()] == free


def test_a_narrower_mask_uses_the_users_own_entries_or_else_uuids(nvml, monkeypatch):
    nvml.cards = THREE
    assert discovery.mask_for(discovery.visible_gpus()[1:2]) == {"CUDA_VISIBLE_DEVICES": "GPU-1abc-def"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,MIG-77")
    assert discovery.mask_for(discovery.visible_gpus()) == {"CUDA_VISIBLE_DEVICES": "2,MIG-77"}


def test_a_lost_card_does_not_hide_the_others(nvml):
    nvml.cards = [None, ("A100", 20)]
    assert [gpu.name for gpu in discovery.visible_gpus()] == ["A100"]


def test_hips_mask_counts_within_the_rocm_runtimes_mask(amd_cards, monkeypatch):
    monkeypatch.setattr(discovery, "is_installed", lambda package: package == "tensorflow-rocm")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    [gpu] = discovery.visible_gpus()
    assert gpu.free_bytes == 21 * 10**9
    assert discovery.mask_for([gpu])["HIP_VISIBLE_DEVICES"] == "1"
    assert amd.usage(gpu).busy_percent == 55


def test_a_discrete_gpu_beats_an_integrated_one_with_more_free_memory(amd_cards):
    with one(claims.candidates(amd.cards(), None)) as [gpu]:
        assert (gpu.index, gpu.name) == (1, "AMD gfx1100")


def test_a_plug_ins_integrated_gpu_is_used_only_when_selected_or_alone(nvml):
    gpus = discovery.named_gpus(["Intel(R) UHD Graphics 630", "Radeon RX 5500M"])
    assert claims.candidates(gpus, None) == gpus[1:]
    assert claims.candidates(gpus, "intel") == claims.candidates(gpus[:1], None) == gpus[:1]


@pytest.mark.parametrize(
    ("select", "indices"), [("2", [2]), ("[0,2]", [0, 2]), ("4090", [1, 2]), ("rtx 30", [0])]
)
def test_select_takes_indices_or_part_of_a_name(nvml, select, indices):
    nvml.cards = THREE
    assert [gpu.index for gpu in claims.candidates(discovery.visible_gpus(), select)] == indices


def test_a_select_that_matches_nothing_lists_what_there_is(nvml):
    nvml.cards = THREE
    with pytest.raises(UserError, match=r"no GPU matches 3\. There is GPU 0 \(RTX 3060\)"):
        claims.candidates(discovery.visible_gpus(), "3")


def test_runs_take_different_cards_by_free_memory_and_say_when_they_share(nvml, capsys):
    nvml.cards = THREE
    with ExitStack() as held:
        taken = [held.enter_context(one(discovery.visible_gpus()))[0].index for _ in range(4)]
    assert taken == [1, 2, 0, 1]
    assert capsys.readouterr().err.count("shared with another run") == 1
    with one(discovery.visible_gpus()) as [gpu]:
        assert gpu.index == 1


def test_a_sweep_takes_only_the_free_cards_and_shares_fit_on_one(nvml, capsys):
    nvml.cards = THREE
    gpus = discovery.visible_gpus()
    with one(gpus[1:2], 0.5), one(gpus[1:2], 0.5), claims.claim(gpus, least=1, most=3) as rest:
        assert [gpu.index for gpu in rest] == [0, 2]
    assert not capsys.readouterr().err


def test_another_processs_claim_holds_until_it_is_killed(nvml):
    nvml.cards = THREE
    gpus = discovery.visible_gpus()
    script = f"""
import pathlib
from orchestrator.runtime.devices import claims
from orchestrator.runtime.devices.gpu import Gpu
claims.CLAIMS = pathlib.Path({str(claims.CLAIMS)!r})
with claims.claim({gpus!r}, least=1, most=1):
    print(flush=True)
    input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with one(gpus) as [beside_it]:
            other.kill()
            other.wait()
            with one(gpus) as [after_it]:
                assert (beside_it.index, after_it.index) == (2, 1)


@pytest.mark.parametrize(
    "values",
    [
        {"gpus": 1.5},
        {"gpus": -1},
        {"gpus": float("nan")},
        {"gpus": 2},
        {"kind": "multi_gpu", "gpus": 0.5},
        {"kind": "gpu", "gpus": 0},
        {"cpu_replicas": 2},
    ],
)
def test_impossible_device_settings_are_refused(values):
    with pytest.raises(UserError, match="is not possible"):
        DeviceSettings(**values)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "5000"}),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "5000"},
        ),
    ],
)
def test_cores_and_memory_stay_within_cgroup_limits_and_affinity(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(budget, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(budget, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(budget.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (budget.usable_cores(), budget.usable_memory()) == (3, 5000)
    monkeypatch.setattr(budget.os, "sched_getaffinity", lambda _: range(2))
    assert budget.usable_cores() == 2


def test_a_card_behind_a_mask_is_also_named_as_the_machine_numbers_it(nvml, monkeypatch):
    nvml.cards = [("A", 20), ("B", 20)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [str(gpu) for gpu in discovery.visible_gpus()] == ["GPU 0 (B, the machine's card 1)"]
