"""Every kind of column and of target by its name, and their stored form."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from orchestrator.config.data import SEVERAL
from orchestrator.data.columns.array_target import ArrayTarget
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.label_sets import LabelsTarget
from orchestrator.data.columns.labels import CategoryColumn
from orchestrator.data.columns.lists import ArrayColumn, TokensColumn
from orchestrator.data.columns.masks import MaskTarget
from orchestrator.data.columns.number_target import NumberTarget
from orchestrator.data.columns.numeric import DateColumn, NumberColumn, VectorColumn
from orchestrator.data.columns.several import SeveralTargets
from orchestrator.data.columns.tags import TagsTarget, WordsColumn
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import AnyTokenizer, TextColumn
from orchestrator.data.columns.text_target import TextTarget
from orchestrator.data.columns.weight import WeightColumn

COLUMN_TYPES: list[type[Column]] = [
    NumberColumn,
    DateColumn,
    VectorColumn,
    CategoryColumn,
    TextColumn,
    TokensColumn,
    ImageColumn,
    ArrayColumn,
    WordsColumn,
    WeightColumn,
]
# By `DataSettings.kind_of_target`.
TARGET_TYPES: dict[str, type[Target]] = {
    "class": ClassTarget,
    "number": NumberTarget,
    "text": TextTarget,
    SEVERAL: SeveralTargets,
    "labels": LabelsTarget,
    "tags": TagsTarget,
    "mask": MaskTarget,
    "array": ArrayTarget,
}


def column_as_json(column: Column | None) -> dict[str, Any] | None:
    """Return a column's stored form. It leaves out the tokenizer, which all columns share."""
    if column is None:
        return None
    keys = [field.name for field in dataclasses.fields(column) if field.name != "tokenizer"]
    return {key: getattr(column, key) for key in ("kind", *keys)}


def column_from_json(
    stored: dict[str, Any] | None, types: Iterable[type[Column]], tokenizer: AnyTokenizer | None
) -> Any:
    """Make a column from its stored form, as the last of `types` that has its kind. None stays None."""
    if stored is None:
        return None
    values = dict(stored)
    column_type = {each.kind: each for each in types}[values.pop("kind")]
    if hasattr(column_type, "tokenizer"):
        values["tokenizer"] = tokenizer
    return column_type(**values)
