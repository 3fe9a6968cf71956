"""The data sets that `data.source` names: two that installed packages hold, and three to download."""

import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from orchestrator.data.read.sources.download import fetched
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.tables.arrays import IMAGE, LABEL, table_of
from orchestrator.data.read.tables.pieces import Chunk, Origin, numbered
from orchestrator.errors import UserError, did_you_mean

# Keras's own copies, with the checksums that keras.datasets gives for them.
MIRROR = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
DOWNLOADS = {
    "mnist": {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    "fashion_mnist": {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    "cifar10": {"cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"},
}


def builtin_files(source: str, language: str, downloads: Path) -> list[File]:
    if source == "digits":
        return [File(_package_folder("sklearn") / "datasets/data/digits.csv.gz", "digits")]
    if source == "dialogue":
        corpus = _package_folder("chatterbot_corpus") / "data"
        folders = {folder.name: folder for folder in corpus.iterdir()}
        if language not in folders:
            raise UserError(
                f"The dialogue package has no data.language={language}. {did_you_mean(language, folders)}"
            )
        return [
            File(path, f"{language}/{path.name}", (path.name,))
            for path in sorted(folders[language].glob("*.yml"))
        ]
    if source not in DOWNLOADS:
        raise UserError(
            f"data.source={source} is not a built-in data set. "
            f"{did_you_mean(source, [*PACKAGED, *DOWNLOADS])}\n"
            "A function of your own is named as module.function."
        )
    return [
        replace(fetched(MIRROR + name, downloads, checksum, source), parts=(name,))
        for name, checksum in DOWNLOADS[source].items()
    ]


def _digits(files: Sequence[File], remarks: list[str]) -> dict[str, Chunk]:
    """Read the digits, which come as one table. Every sixth row is kept for the test."""
    rows = np.loadtxt(files[0].path, np.uint8, delimiter=",", encoding="ascii")
    arrays = {IMAGE: rows[:, :64].reshape(-1, 8, 8, 1), LABEL: rows[:, 64]}
    chunk = numbered(table_of(arrays, "digits", {IMAGE: {"white": "16"}}), Origin("digits"))
    is_test = np.arange(len(chunk)) % 6 == 0
    return {"train": chunk.where(~is_test), "test": chunk.where(is_test)}


def _dialogue(files: Sequence[File], remarks: list[str]) -> dict[str, Chunk]:
    """Pair each line of a conversation with the line that follows it."""
    import yaml

    every_pair: list[tuple[str, str]] = []
    for file in files:
        # Every value as text: a reply may well be "No" or "1984".
        content = yaml.load(file.path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        for conversation in content["conversations"]:
            if isinstance(conversation, list):
                lines = [line.strip() for line in conversation if isinstance(line, str)]
                every_pair += filter(all, itertools.pairwise(lines))
    pairs = dict.fromkeys(every_pair)
    count = len(every_pair)
    if count > len(pairs):
        remarks.append(
            f"The dialogue package repeats {count - len(pairs):,} of its {count:,} pairs; each is used once."
        )
    table = pa.table({"question": [pair[0] for pair in pairs], "answer": [pair[1] for pair in pairs]})
    return {"train": numbered(table, Origin("the dialogue package", "pair"))}


PACKAGED = {"digits": _digits, "dialogue": _dialogue}


def _package_folder(package: str) -> Path:
    """Find a package without importing it, which takes scikit-learn a second."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise UserError(
            f"This data set needs the package {package}.\nInstall orchestrator with its dependencies."
        )
    return Path(next(iter(spec.submodule_search_locations)))
