"""The overrides of a tiny run for each built-in task and model, and the files that those read."""

import json

import numpy as np

from tests.samples import OVERRIDES, write_samples
from tests.tiny_encoders import image_encoder, text_encoder

ROWS = ["data.path=rows.jsonl", "data.inputs=[a]", "data.weight=w", "model.dropout=0.1"]
TEXT = ["+experiment=text", "data.path=rows.csv", "data.inputs=[answer]", "data.target=grade"]
PRICES = ["+experiment=regression", "data.path=rows.csv", "data.inputs=[size,shop]", "data.target=price"]
CHATBOT = [*OVERRIDES["chatbot"], "model.dropout=0.1"]
PRETRAINED = ["model=pretrained", "model.preset=bert", "data.path=rows.csv"]
TASKS = {
    "table": OVERRIDES["classification"],
    "table_ensemble": [*PRICES, "model=table_ensemble"],
    "images": [*OVERRIDES["images"], "model.batch_norm=true"],
    "regression": PRICES,
    "text": TEXT,
    "transformer": [*CHATBOT, "model=transformer", "model.depth=1", "trainer.precision=mixed_bfloat16"],
    "pairs": OVERRIDES["pairs"],
    "similarity": OVERRIDES["similarity"],
    "retrieval": [*PRETRAINED, "+experiment=pairs", "data.inputs=[질문,answer]"],
    "pretrained_images": [*OVERRIDES["images"], "model=pretrained", "model.preset=vit"],
    "several": [*ROWS, "data.target=[sign,b]"],
    "labels": [*ROWS, "data.target=signs", "data.target_kind=labels"],
    "array": [*ROWS, "data.target=pair", "data.target_kind=array"],
    "tags": [*ROWS, "data.inputs=[words]", "data.target=signs", "data.target_kind=tags"],
    "mask": [
        *[*ROWS, "data.path=rows.npz", "data.inputs=[x]", "data.target=y", "data.target_kind=mask"],
        *["model.filters=[2,2]", "task.flips=[vertical]"],
    ],
}
# The stand-in computes no values for these.
WITH_CUDNN = {
    "gru": CHATBOT,
    "lstm_attention": [*CHATBOT, "model=lstm_attention", "trainer.precision=mixed_float16"],
}


def write_task_files(folder):
    write_samples(folder)
    text_encoder(folder / "bert")
    image_encoder(folder / "vit")
    generator = np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as file:
        for a, b in generator.normal(size=(40, 2)).round(2).tolist():
            signs = ["up" if value > 0 else "down" for value in (a, b)]
            row = {"a": a, "b": b, "w": abs(b), "sign": signs[0], "signs": signs, "pair": [a, b]}
            print(json.dumps(row | {"words": f"{a} {b}"}), file=file)
    images = generator.integers(0, 256, (40, 6, 6), np.uint8)
    np.savez(folder / "rows.npz", x=images, y=(images > 127).astype(np.uint8), w=np.ones(40))
