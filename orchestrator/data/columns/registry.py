"""Every kind of column by its name, and a column's stored form."""

import dataclasses
from typing import Any

from orchestrator.data.columns.base import Column
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.labels import CategoryColumn, ClassTarget
from orchestrator.data.columns.lists import ArrayColumn, TokensColumn
from orchestrator.data.columns.numeric import DateColumn, NumberColumn, NumberTarget, VectorColumn
from orchestrator.data.columns.preset_images import PresetImageColumn
from orchestrator.data.columns.tags import WordsColumn
from orchestrator.data.columns.target_types import TARGET_TYPES
from orchestrator.data.columns.text import AnyTokenizer, TextColumn
from orchestrator.data.columns.weight import WeightColumn

_COLUMNS: tuple[type[Column], ...] = (
    *(NumberColumn, DateColumn, VectorColumn, CategoryColumn, TextColumn, TokensColumn, ImageColumn),
    *(ArrayColumn, WordsColumn, WeightColumn, ClassTarget, NumberTarget),
)
_COLUMN_TYPES = {column.kind: column for column in (*_COLUMNS, *TARGET_TYPES.values())}


def column_as_json(column: Column) -> dict[str, Any]:
    """Without the tokenizer, which all columns share."""
    keys = [field.name for field in dataclasses.fields(column) if field.name != "tokenizer"]
    return {key: getattr(column, key) for key in ("kind", *keys)}


def column_from_json(values: dict[str, Any], tokenizer: AnyTokenizer | None, has_preset: bool) -> Column:
    values = dict(values)
    kind = values.pop("kind")
    column_type = PresetImageColumn if has_preset and kind == "image" else _COLUMN_TYPES[kind]
    if hasattr(column_type, "tokenizer"):
        values["tokenizer"] = tokenizer
    return column_type(**values)
