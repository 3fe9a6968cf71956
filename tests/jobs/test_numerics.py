"""A resume on a GPU is exact only under op determinism."""

import dataclasses
import json

import pytest

import orchestrator
from orchestrator.compat.tensorflow import deterministic_ops
from orchestrator.engine.stepper import StepPlan
from orchestrator.runs.numerics import FILE, Numerics, why_unknown
from orchestrator.runtime.devices.device import Device
from orchestrator.runtime.devices.gpu import Gpu
from tests.runs import SMALL, run_info

ON_A_CARD = Device("GPU 0", 1, None, [Gpu("CUDA", 0, "RTX 4090", "GPU-a", "GPU-a")])


@pytest.mark.parametrize(
    ("file", "run_tags", "is_unknown"),
    [
        ("config.yaml", {}, False),
        ("checkpoints/step-000000008.npz", {}, True),
        ("fits/2/checkpoints/step-000000008.npz", {}, True),
        ("checkpoints/step-000000008.npz", {"forked_at_step": "8"}, False),
        ("checkpoints/step-000000009.npz", {"forked_at_step": "8"}, True),
    ],
)
def test_numerics_are_missed_only_once_a_run_has_trained(tmp_path, file, run_tags, is_unknown):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    assert bool(why_unknown(tmp_path, run_tags)) is is_unknown

    (tmp_path / FILE).touch()
    assert why_unknown(tmp_path, run_tags) == []


@pytest.mark.slow
def test_a_run_whose_numerics_are_missing_is_tagged_when_it_resumes(stop_early, workdir):
    config = [*SMALL, "trainer.epochs=3", "checkpoint.every_steps=8"]
    run_id = stop_early(config, step=8)
    for file in list(workdir.rglob(FILE)):
        file.unlink()

    orchestrator.train(config)

    assert run_info(run_id).tags["not_bit_exact"].startswith("from step 8: its numerics.json is missing")


def test_both_starts_on_a_gpu_need_determinism():
    loose = Numerics.of(ON_A_CARD, StepPlan(), 1)
    with deterministic_ops():
        strict = Numerics.of(ON_A_CARD, StepPlan(), 1)

    assert strict.why_inexact(strict) == []
    for now, earlier in [(loose, loose), (loose, strict), (strict, loose)]:
        [cause] = now.why_inexact(earlier)
        assert "device.deterministic=true" in cause


@pytest.mark.parametrize(("device", "is_exact"), [(Device("CPU", 1, None), True), (ON_A_CARD, False)])
def test_a_run_of_format_3_resumes_exactly_only_on_a_cpu(tmp_path, device, is_exact):
    with deterministic_ops():
        now = Numerics.of(device, StepPlan(), 1)
    stored = dataclasses.asdict(now)
    del stored["deterministic"]
    stored["revision"] = 2 if stored.pop("ordered_sums") else 1
    (tmp_path / FILE).write_text(json.dumps({"format": 3, **stored}))

    assert (now.why_inexact(Numerics.read(tmp_path)) == []) is is_exact


@pytest.mark.slow
def test_a_configs_run_is_tagged_when_it_resumes_on_a_gpu(stop_early, monkeypatch):
    on_this_machine = Numerics.of
    monkeypatch.setattr(Numerics, "of", lambda _, *rest, **named: on_this_machine(ON_A_CARD, *rest, **named))
    config = [*SMALL, "trainer.epochs=3", "checkpoint.every_steps=8"]
    run_id = stop_early(config, step=8)
    assert "not_bit_exact" not in run_info(run_id).tags

    orchestrator.train(config)

    assert run_info(run_id).tags["not_bit_exact"].startswith("from step 8: a GPU repeats its bits only")
