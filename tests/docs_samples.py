"""The files that the docs' commands name, as small as they can be."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.samples import PHRASES, write_csv
from tests.tiny_encoders import text_encoder


def write_samples(folder):
    numbers = random.Random(0)
    rows = ["text,reply,size,city,price,label"]
    for index in range(300):
        size, mood = numbers.uniform(20, 200), index % 2
        text = f"{numbers.choice(['오늘은', '이 영화는', '점심이'])} {index}번째로 {['좋다', '별로다'][mood]}"
        reply, label = [("다행이에요", "good"), ("아쉽네요", "bad")][mood]
        rows.append(f"{text},{reply},{size:.1f},{numbers.choice(['서울', '부산'])},{3 * size:.0f},{label}")
    (folder / "rows.csv").write_text("\n".join(rows), encoding="utf-8")
    for index in range(20):
        path = folder / "images" / ["cat", "dog"][index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (index % 2 * 200, index, 0)).save(path)
    shutil.copytree(Path(__file__).parents[1] / "examples", folder / "examples")


def write_layouts(folder):
    """One of each layout that the pages draw."""
    texts = [{"text": english, "label": ["pos", "neg"][row % 2]} for row, (_, english) in enumerate(PHRASES)]
    pairs = [{"question": f"what is {row}", "answer": english} for row, (_, english) in enumerate(PHRASES)]
    houses = [{"size": row, "price": 3 * row + 0.5} for row in range(30)]
    tables = {"reviews.csv": texts, "new.csv": texts[:3], "faq.csv": pairs, "houses/train.csv": houses[:24]}
    tables["houses/검증.csv"] = houses[24:]
    tables["leaves/train.csv"] = [{"id": row, "disease": ["rust", "rot"][row % 2]} for row in range(20)]
    for name, rows in tables.items():
        write_csv(_new(folder / name), rows)
    pq.write_table(pa.Table.from_pylist(texts), _new(folder / "emotion/data/train-00000.parquet"))

    tagged = [(english.split()[:3], ["O", "B-COLOUR", "B-THING"]) for _, english in PHRASES]
    turns = [list(zip(["user", "assistant"], pair, strict=True)) for pair in PHRASES]
    lines = {
        "chats.jsonl": [json.dumps({"messages": [{"role": r, "content": c} for r, c in t]}) for t in turns],
        "rows.jsonl": [json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in tagged],
        "train.conll": ["".join(map("{} {}\n".format, words, tags)) for words, tags in tagged],
        "corpus/train.ko": [korean for korean, _ in PHRASES],
        "corpus/train.en": [english for _, english in PHRASES],
        **{f"reviews/train/{row['label']}/{number}.txt": [row["text"]] for number, row in enumerate(texts)},
    }
    for name, content in lines.items():
        _new(folder / name).write_text("\n".join(content) + "\n", "utf-8")

    numbers = np.random.default_rng(0)
    for row in range(20):
        pixels = numbers.integers(0, 255, (16, 16, 3), np.uint8)
        for name in (f"pets/Training/{['cat', 'dog'][row % 2]}", "leaves/train_images", "roads/images"):
            Image.fromarray(pixels).save(_new(folder / name / f"{row}.jpg"))
        Image.fromarray(pixels[..., 0] // 128).save(_new(folder / f"roads/masks/{row}.png"))
    np.save(_new(folder / "signals/X_train.npy"), numbers.normal(size=(30, 4)))
    np.save(folder / "signals/y_train.npy", np.arange(30) % 2)
    text_encoder(folder / "encoder")


def _new(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
