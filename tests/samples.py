"""A tiny data set and a quick run for each built-in task."""

import csv
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

THINGS = {"사과": "apple", "바다": "sea", "구름": "cloud", "나무": "tree", "고양이": "cat", "책상": "desk"}
COLOURS = {"빨간": "red", "파란": "blue", "노란": "yellow", "검은": "black", "하얀": "white"}
PHRASES = [
    (f"{colour} {thing}", f"a {COLOURS[colour]} {THINGS[thing]} ㅋㅋ")
    for colour, thing in itertools.product(COLOURS, THINGS)
]

_TEXT = ["data.path=rows.csv", "data.validation_path=new.csv", "trainer.batch_size=8"]
_TABLE = [*_TEXT, "trainer.epochs=4", "model.hidden=[8]"]
SMALL_GRU = ["model.width=16", "model.units=24"]
OVERRIDES = {
    "classification": ["+experiment=table", *_TABLE, "data.inputs=[size,shop]", "data.target=grade"],
    "regression": ["+experiment=regression", *_TABLE, "data.inputs=[size,shop]", "data.target=price"],
    "images": ["+experiment=images", "data.path=pictures", "data.validation_path=new", "trainer.epochs=2"],
    "chatbot": ["+experiment=chatbot", *_TEXT, "data.inputs=[질문]", "data.target=answer", *SMALL_GRU],
    "pairs": ["+experiment=pairs", *_TEXT, "data.inputs=[질문,answer]", "trainer.epochs=2", "model.width=16"],
    "similarity": [
        *["+experiment=similarity", *_TEXT, "data.inputs=[질문,answer]", "data.target=price"],
        *["trainer.epochs=4", "model.width=16"],
    ],
}


def write_csv(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_samples(folder):
    """`rows.csv` and `pictures/` to train on, and `new.csv` and `new/` to validate on."""
    rng = np.random.default_rng(0)
    rows = []
    for question, answer in PHRASES * 2:
        size = int(rng.integers(1, 100))
        rows.append(
            {
                "질문": question,
                "answer": answer,
                "size": size,
                "shop": ["서울", "부산"][size % 2],
                "grade": "001" if size < 50 else "큰",
                "price": 1000 + 10 * size,
            }
        )
    write_csv(folder / "rows.csv", rows[:48])
    write_csv(folder / "new.csv", rows[48:])
    for split, (label, low), number in itertools.product(
        ("pictures", "new"), (("dark", 0), ("밝은", 150)), range(4)
    ):
        (folder / split / label).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(low, low + 100, (6, 6, 3), np.uint8)
        Image.fromarray(pixels).save(folder / split / label / f"{number}.png")
