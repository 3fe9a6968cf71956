import csv

import numpy as np
import pytest

from tests.tiny_encoders import image_encoder, text_encoder

_WORDS = {"fruit": ["apple", "pear", "plum", "가개"], "tool": ["saw", "drill", "wrench", "노누"]}


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return text_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return image_encoder(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    """80 rows. `a` has words of the kind `label`, and `b` shares `score` of its three words."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("rows") / "rows.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["a", "b", "label", "score", "same", "tags"])
        for row in range(80):
            label, shared = list(_WORDS)[row % 2], row % 4
            words = [*random.choice(_WORDS[label], 2), str(row)]
            others = [
                *words[3 - shared :],
                *(str(number) for number in random.integers(100, 999, 3 - shared)),
            ]
            rows.writerow([" ".join(words), " ".join(others), label, shared, int(shared > 1), "B-X I-X O"])
    return path
