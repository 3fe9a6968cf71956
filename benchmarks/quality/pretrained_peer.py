"""sentence-transformers' side of `pretrained.py`, which runs this with the peer's Python.

pretrained_peer.py train MODEL TRAIN.tsv DEV.tsv RATE    one epoch; prints its figures as JSON
pretrained_peer.py embed MODEL TEXTS.json OUT.npy
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import sentence_transformers as st
import torch
from scipy.stats import spearmanr


def columns(path: str) -> dict[str, list]:
    header, *rows = (line.split("\t") for line in Path(path).read_text("utf-8").rstrip("\n").split("\n"))
    table = {name: [row[header.index(name)] for row in rows] for name in ("sentence1", "sentence2", "score")}
    return table | {"score": [float(score) / 5 for score in table["score"]]}


def train(model: st.SentenceTransformer, training: str, development: str, rate: str) -> None:
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    pairs = Dataset.from_dict(columns(training))
    held_out = columns(development)
    arguments = st.SentenceTransformerTrainingArguments(
        output_dir="peer",
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=float(rate),
        warmup_steps=round(len(pairs) / 320),
        lr_scheduler_type="cosine",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = st.SentenceTransformerTrainer(model, arguments, pairs, loss=CosineSimilarityLoss(model))
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    first, second = (
        model.encode(held_out[name], normalize_embeddings=True) for name in ("sentence1", "sentence2")
    )
    spearman = spearmanr((first * second).sum(axis=1), held_out["score"]).statistic
    print(json.dumps({"pairs_per_s": len(pairs) / seconds, "spearman": spearman, "version": st.__version__}))


def embed(model: st.SentenceTransformer, texts: str, out: str) -> None:
    np.save(out, model.encode(json.loads(Path(texts).read_bytes()), normalize_embeddings=True))


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    action, name, *rest = sys.argv[1:]
    {"train": train, "embed": embed}[action](st.SentenceTransformer(name, device="cpu"), *rest)
