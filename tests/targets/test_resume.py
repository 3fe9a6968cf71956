import json

import numpy as np
import pytest

import orchestrator
from tests.runs import curves, run_info

ROWS = ["data.path=rows.jsonl", "data.inputs=[a]", "data.weight=w", "model.dropout=0.1"]
KINDS = {
    "several": ["data.target=[sign,b]"],
    "labels": ["data.target=signs", "data.target_kind=labels", "task.threshold=auto"],
    "array": ["data.target=pair", "data.target_kind=array"],
    "tags": [
        "data.inputs=[words]",
        "data.target=signs",
        "data.target_kind=tags",
        "model.width=4",
        "model.depth=1",
    ],
    "mask": [
        "data.path=rows.npz",
        "data.inputs=[x]",
        "data.target=y",
        "data.target_kind=mask",
        "model.filters=[2]",
        "task.flips=[vertical]",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_continued_from_its_checkpoint_equals_one_that_never_stopped(table, workdir, cli, kind):
    rows = []
    for a, b in table.values[:80].tolist():
        signs = ["up" if value > 0 else "down" for value in (a, b)]
        rows.append(
            {
                "a": a,
                "b": b,
                "w": abs(b),
                "sign": signs[0],
                "signs": signs,
                "pair": [a, b],
                "words": f"{a} {b}",
            }
        )
    (workdir / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    images = np.random.default_rng(0).integers(0, 256, (80, 6, 6), np.uint8)
    np.savez("rows.npz", x=images, y=(images > 127).astype(np.uint8), w=np.ones(80))
    overrides = [*ROWS, *KINDS[kind], "trainer.log_every=1"]
    first = orchestrator.train([*overrides, "trainer.epochs=1"])
    assert cli("resume", first.id, "trainer.epochs=3").returncode == 0
    whole = orchestrator.train([*overrides, "trainer.epochs=3", "resume=never"])
    assert run_info(first.id).tags["weights_sha256"] == whole.weights_sha256
    assert curves(first.id) == curves(whole.id)
