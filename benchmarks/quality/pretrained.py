"""Compare the fine-tuning of pretrained encoders with sentence-transformers: quality, speed and memory.

    python -m benchmarks pretrained --data FOLDER --peer-python PEER/bin/python [--pairs N] [PART ...]

    agreement   the embeddings of both libraries before any training
    speed       one epoch of both on the same pairs: pairs a second, Spearman and peak memory
    similarity  our command on the whole training file
    images      ResNet-18 on the CIFAR-10 sample

FOLDER holds sts-train.tsv, sts-dev.tsv and cifar10-sample.tar.gz. PEER is an environment of its own with
torch and sentence-transformers[train]. The models come from Hugging Face. Each command starts in an empty
folder, and takes all the cores.
"""

import argparse
import json
import os
import random
import sys
from pathlib import Path

import numpy as np

from benchmarks.arguments import add_names, resolved_path
from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from benchmarks.stores import query

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RESNET = "timm/resnet18.a1_in1k"
PEER = str(Path(__file__).with_name("pretrained_peer.py").resolve())
RATE = "5e-5"  # our default, which the peer gets too
TEXTS = [
    "오늘은 날씨가 참 좋네요 ㅋㅋ",
    "A man is playing the guitar.",
    "",
    "  Naïve café, 東京 😀 ",
    "아주 긴 글 long text. " * 300,
]
EMBED = """
import json, numpy, orchestrator
numpy.save("ours", orchestrator.load("last").embed(json.load(open("texts"))))
"""


def measured(command: list[str], folder: Path) -> dict[str, float]:
    """Run a command, and return its seconds, its peak memory, and what it logged or printed last."""
    done = run_command(command, folder)
    figures = {"seconds": done.seconds, "peak_gb": done.peak_bytes / 1e9}
    if PEER in command:
        return figures | json.loads(done.output.splitlines()[-1])
    return figures | dict(query(folder, "SELECT key, value FROM latest_metrics"))


def similarity_command(training: Path, development: Path, encoder: str) -> list[str]:
    model = ["+experiment=similarity", "model=pretrained", f"model.preset=hf://{encoder}", "trainer.epochs=1"]
    files = [f"data.path={training}", f"data.validation_path={development}"]
    columns = ["data.inputs=[sentence1,sentence2]", "data.target=score"]
    return [*ORCHESTRATOR, *model, *files, *columns, "device=cpu"]


def some_pairs(data: Path, count: int, folder: Path) -> Path:
    header, *rows = (data / "sts-train.tsv").read_text("utf-8").rstrip("\n").split("\n")
    chosen = random.Random(0).sample(rows, min(count, len(rows)))
    (folder / "pairs.tsv").write_text("\n".join([header, *chosen, ""]), "utf-8")
    return folder / "pairs.tsv"


def agreement(options: argparse.Namespace, folder: Path) -> None:
    pairs = some_pairs(options.data, 4, folder)
    (folder / "texts").write_text(json.dumps(TEXTS))
    run_command([*similarity_command(pairs, pairs, options.encoder), "optimizer.learning_rate=0"])
    run_command([sys.executable, "-c", EMBED])
    run_command([options.peer_python, PEER, "embed", options.encoder, "texts", "theirs"])
    gap = np.abs(np.load(folder / "ours.npy") - np.load(folder / "theirs.npy")).max()
    print(f"agreement   the embeddings differ by at most {gap:.1e} (target 1e-4)")


def speed(options: argparse.Namespace, folder: Path) -> None:
    pairs = some_pairs(options.data, options.pairs, folder)
    development = options.data / "sts-dev.tsv"
    ours = measured(similarity_command(pairs, development, options.encoder), folder)
    ours |= {"pairs_per_s": ours["throughput/mean_examples_per_s"], "spearman": ours["val/spearman"]}
    peer = [options.peer_python, PEER, "train", options.encoder, str(pairs), str(development), RATE]
    theirs = measured(peer, folder)
    for name, figures in (("orchestrator", ours), (f"sentence-transformers {theirs['version']}", theirs)):
        print(f"speed       {name}: {figures['pairs_per_s']:.1f} pairs/s, {summary(figures)}")
    speed_ratio = ours["pairs_per_s"] / theirs["pairs_per_s"]
    memory_ratio = ours["peak_gb"] / theirs["peak_gb"]
    print(f"speed       {speed_ratio:.2f}x the pairs/s (target 2), {memory_ratio:.2f}x the memory (target 1)")


def similarity(options: argparse.Namespace, folder: Path) -> None:
    files = options.data / "sts-train.tsv", options.data / "sts-dev.tsv"
    ours = measured(similarity_command(*files, options.encoder), folder)
    ours["spearman"] = ours["val/spearman"]
    pace = ours["throughput/mean_examples_per_s"]
    print(f"similarity  {pace:.1f} pairs/s, {summary(ours)} (target Spearman 0.85)")


def images(options: argparse.Namespace, folder: Path) -> None:
    model = ["+experiment=images", "model=pretrained", f"model.preset=hf://{RESNET}", "device=cpu"]
    ours = measured([*ORCHESTRATOR, *model, f"data.path={options.data / 'cifar10-sample.tar.gz'}"], folder)
    accuracy = ours["test/accuracy"]
    minutes = ours["seconds"] / 60
    print(f"images      test accuracy {accuracy:.3f} in {minutes:.1f} minutes (target 0.80 in 15)")


def summary(figures: dict[str, float]) -> str:
    return (
        f"Spearman {figures['spearman']:.4f}, {figures['peak_gb']:.2f} GB, {figures['seconds']:.0f} s in all"
    )


PARTS = {part.__name__: part for part in (agreement, speed, similarity, images)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "parts", PARTS)
    parser.add_argument("--data", type=resolved_path, required=True)
    parser.add_argument("--peer-python", default=sys.executable, type=os.path.abspath)
    parser.add_argument(
        "--pairs", type=int, default=192, help="a random sample of the training file, for speed"
    )
    parser.add_argument("--encoder", default=ENCODER)


def main(options: argparse.Namespace) -> None:
    for name in options.parts:
        with scratch_folder() as folder:
            PARTS[name](options, folder)
        sys.stdout.flush()
