"""Shorthand for the tests of the data layer."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from orchestrator.config.data import DataSettings
from orchestrator.data.prepare import prepare
from orchestrator.errors import UserError


def prepared(path=None, *, workers=1, preprocessor=None, **settings):
    settings = DataSettings(path=path and str(path), **settings)
    return prepare(settings, workers=workers, preprocessor=preprocessor)


def refusal(path=None, **settings):
    with pytest.raises(UserError) as error:
        prepared(path, **settings)
    return str(error.value)


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return path


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def numbers_csv(name="data.csv", rows=40, start=0):
    lines = [(index * 1.5, "odd" if index % 2 else "even") for index in range(start, start + rows)]
    return write(name, csv_text([("x", "y"), *lines]))


def everything(rows):
    return rows.take(np.arange(len(rows)))


def contents(dataset):
    return {
        split: {key: array.tolist() for key, array in everything(rows).items()}
        for split, rows in dataset.splits.items()
    }


def counts(dataset):
    return tuple(dataset.summary()["rows"].values())


def store_bytes(dataset):
    return {path.name: path.read_bytes() for path in dataset.folder.iterdir() if path.name != "store.json"}


def raw_values(dataset, split="train"):
    """The first input, a number, in its own units."""
    column = dataset.preprocessor.columns[0]
    return everything(dataset.splits[split])["numbers"][:, 0] * column.scale[0] + column.mean[0]


def labels(dataset, split="train"):
    return [dataset.preprocessor.classes[index] for index in everything(dataset.splits[split])["target"]]


def texts(dataset, key="text_0", split="train"):
    return dataset.preprocessor.decode_text(everything(dataset.splits[split])[key])
