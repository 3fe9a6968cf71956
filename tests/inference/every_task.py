"""A tiny run of each built-in task and model, and the rows to predict with it."""

import json
from pathlib import Path

import numpy as np

from tests.samples import OVERRIDES, read_csv, write_samples

_ROWS = ["data.path=rows.jsonl", "trainer.epochs=2", "optimizer.learning_rate=0.01"]
_TABLE = [*_ROWS, "data.inputs=[size,shop]"]
_CHAT = [
    *(text for text in OVERRIDES["chatbot"] if "model." not in text),
    "trainer.epochs=2",
    "task.samples=0",
]
_MASK = ["data.path=masks.npz", "data.target=label", "data.target_kind=mask"]
_TAGS = ["data.inputs=[질문]", "data.target=marks", "data.target_kind=tags"]
RUNS = OVERRIDES | {
    "text": ["+experiment=text", *_ROWS, "data.inputs=[질문]", "data.target=grade", "model.width=8"],
    "several": [*_TABLE, "data.target=[grade,price]"],
    "labels": [*_TABLE, "data.target=marks", "data.target_kind=labels", "task.threshold=auto"],
    "array": [*_TABLE, "data.target=pair", "data.target_kind=array"],
    "tags": [*_ROWS, *_TAGS, "model.width=4", "model.depth=3"],
    "mask": [*_MASK, "model.filters=[2,2]", "trainer.epochs=2"],
    "table_ensemble": [
        *["+experiment=table", "model=table_ensemble", *_TABLE],
        *["data.target=grade", "model.hidden=[8]"],
    ],
    "transformer": [*_CHAT, "model=transformer", "model.width=8", "model.units=8", "model.depth=1"],
}


def input_of(run):
    return {"images": "new", "mask": "masks.npz"}.get(run, "rows.jsonl")


def write_data(folder):
    write_samples(folder)
    lines = []
    for row in read_csv(folder / "rows.csv"):
        size = int(row["size"])
        marks = [["odd", "even"][size % 2], ["small", "large"][size > 50]]
        lines.append(
            json.dumps(row | {"size": size, "price": 10 * size, "marks": marks, "pair": [size, -size]})
        )
    Path(folder, "rows.jsonl").write_text("\n".join(lines))
    images = np.random.default_rng(0).integers(0, 256, (30, 6, 6), np.uint8)
    np.savez(folder / "masks.npz", x=images, y=(images > 127).astype(np.uint8))


def assert_agrees(found, expected):
    """The same columns, with equal labels and numbers that agree to 1e-4."""
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4, strict=False, err_msg=name)
        else:
            assert np.asarray(found[name]).tolist() == values.tolist(), name
