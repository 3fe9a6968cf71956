"""Fine-tuning pretrained encoders: quality, speed and memory, against sentence-transformers.

    python benchmarks/pretrained.py --data FOLDER --peer-python PEER/bin/python [--pairs N] [PART ...]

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
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

ENCODER, RESNET = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "timm/resnet18.a1_in1k"
PEER = str(Path(__file__).with_name("pretrained_peer.py").resolve())
OURS = [sys.executable, "-m", "orchestrator"]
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
    """Its seconds, its peak memory, and what it logged or printed last."""
    started = time.perf_counter()
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=out, stderr=err).pid, 0)
    figures = {"seconds": time.perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{(folder / 'err').read_text()}")
    if PEER in command:
        return figures | json.loads(["{}", *(folder / "out").read_text().splitlines()][-1])
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        return figures | dict(store.execute("SELECT key, value FROM latest_metrics"))


def similarity_command(training: Path, development: Path, encoder: str) -> list[str]:
    model = ["+experiment=similarity", "model=pretrained", f"model.preset=hf://{encoder}", "trainer.epochs=1"]
    files = [f"data.path={training}", f"data.validation_path={development}"]
    return [*OURS, *model, *files, "data.inputs=[sentence1,sentence2]", "data.target=score", "device=cpu"]


def some_pairs(data: Path, count: int, folder: Path) -> Path:
    header, *rows = (data / "sts-train.tsv").read_text("utf-8").rstrip("\n").split("\n")
    chosen = random.Random(0).sample(rows, min(count, len(rows)))
    (folder / "pairs.tsv").write_text("\n".join([header, *chosen, ""]), "utf-8")
    return folder / "pairs.tsv"


def agreement(options: argparse.Namespace, folder: Path) -> None:
    pairs = some_pairs(options.data, 4, folder)
    (folder / "texts").write_text(json.dumps(TEXTS))
    measured([*similarity_command(pairs, pairs, options.encoder), "optimizer.learning_rate=0"], folder)
    measured([sys.executable, "-c", EMBED], folder)
    measured([options.peer_python, PEER, "embed", options.encoder, "texts", "theirs"], folder)
    gap = np.abs(np.load(folder / "ours.npy") - np.load(folder / "theirs.npy")).max()
    print(f"agreement   the embeddings differ by at most {gap:.1e} (target 1e-4)")


def speed(options: argparse.Namespace, folder: Path) -> None:
    pairs, development = some_pairs(options.data, options.pairs, folder), options.data / "sts-dev.tsv"
    ours = measured(similarity_command(pairs, development, options.encoder), folder)
    ours |= {"pairs_per_s": ours["throughput/mean_examples_per_s"], "spearman": ours["val/spearman"]}
    peer = [options.peer_python, PEER, "train", options.encoder, str(pairs), str(development), RATE]
    theirs = measured(peer, folder)
    for name, figures in (("orchestrator", ours), (f"sentence-transformers {theirs['version']}", theirs)):
        print(f"speed       {name}: {figures['pairs_per_s']:.1f} pairs/s, {summary(figures)}")
    speed_ratio, memory_ratio = (ours[key] / theirs[key] for key in ("pairs_per_s", "peak_gb"))
    print(f"speed       {speed_ratio:.2f}x the pairs/s (target 2), {memory_ratio:.2f}x the memory (target 1)")


def similarity(options: argparse.Namespace, folder: Path) -> None:
    files = options.data / "sts-train.tsv", options.data / "sts-dev.tsv"
    ours = measured(similarity_command(*files, options.encoder), folder)
    pace, ours["spearman"] = ours["throughput/mean_examples_per_s"], ours["val/spearman"]
    print(f"similarity  {pace:.1f} pairs/s, {summary(ours)} (target Spearman 0.85)")


def images(options: argparse.Namespace, folder: Path) -> None:
    model = ["+experiment=images", "model=pretrained", f"model.preset=hf://{RESNET}", "device=cpu"]
    ours = measured([*OURS, *model, f"data.path={options.data / 'cifar10-sample.tar.gz'}"], folder)
    accuracy, minutes = ours["test/accuracy"], ours["seconds"] / 60
    print(f"images      test accuracy {accuracy:.3f} in {minutes:.1f} minutes (target 0.80 in 15)")


def summary(figures: dict[str, float]) -> str:
    return (
        f"Spearman {figures['spearman']:.4f}, {figures['peak_gb']:.2f} GB, {figures['seconds']:.0f} s in all"
    )


def main() -> None:
    parts = {part.__name__: part for part in (agreement, speed, similarity, images)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--peer-python", default=sys.executable, type=os.path.abspath)
    parser.add_argument(
        "--pairs", type=int, default=192, help="a random sample of the training file, for speed"
    )
    parser.add_argument("--encoder", default=ENCODER)
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
