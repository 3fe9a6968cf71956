"""Makes the planned columns what a pretrained encoder takes, and finds the tokens that training meets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.config.data import DataSettings
from orchestrator.data.build.plan import ColumnPlan
from orchestrator.data.cache.arrays import Ragged, map_array
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.preset_images import PresetImageColumn
from orchestrator.data.columns.tags import WordsColumn
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.dataset import mapped_arrays
from orchestrator.data.fields import input_fields
from orchestrator.data.presets.preset import Preset
from orchestrator.data.presets.tokenizer import PresetTokenizer
from orchestrator.errors import UserError
from orchestrator.terminal import listed

_ROWS_AT_ONCE = 1 << 13


def for_encoder(plan: ColumnPlan, preset: Preset, settings: DataSettings) -> tuple[ColumnPlan, Preset]:
    """Fit the plan and the preset to each other. Columns or settings that do not suit raise `UserError`."""
    _check(plan.inputs, preset, settings)
    inputs: list[Column] = []
    for column in plan.inputs:
        if isinstance(column, TextColumn):
            column = replace(column, max_tokens=preset.token_limit(settings.max_tokens, len(plan.inputs)))
        elif isinstance(column, ImageColumn) and preset.pixels and column.name not in plan.inherited:
            column = PresetImageColumn.of(column, preset.pixels)
        inputs.append(column)
    if preset.tokenizer:
        marks_words = isinstance(inputs[0], WordsColumn)
        preset = replace(preset, tokenizer=replace(preset.tokenizer, marks_words=marks_words))
    return replace(plan, inputs=inputs), preset


def tokens_in_training(folder: Path, preprocessor: Preprocessor) -> list[int]:
    """Return the tokens of the training rows in the store `folder`, by the publisher's numbers."""
    tokenizer = preprocessor.tokenizer
    assert isinstance(tokenizer, PresetTokenizer)
    arrays = mapped_arrays(folder, preprocessor)
    training = map_array(folder / "train.rows", "int64")
    is_used = np.zeros(tokenizer.size, bool)
    for name in input_fields(preprocessor.fields):
        ids = arrays[name]
        assert isinstance(ids, Ragged)
        for start in range(0, len(training), _ROWS_AT_ONCE):
            is_used[ids.padded(training[start : start + _ROWS_AT_ONCE], None)] = True
    return np.unique(tokenizer.own_ids(np.flatnonzero(is_used[1:]) + 1)).tolist()


def _check(inputs: Sequence[Column], preset: Preset, settings: DataSettings) -> None:
    kind: type[Column] = TextColumn
    most = 2
    wanted = "one or two columns of text"
    if preset.pixels:
        kind = ImageColumn
        most = 1
        wanted = "one column of images"
    if len(inputs) > most or not all(isinstance(column, kind) for column in inputs):
        found = listed([f"{column.name} ({column.kind})" for column in inputs], 6)
        raise UserError(
            f"{preset.name} takes {wanted}, and the data gives {found}.\n"
            f"Choose them with data.inputs=[COLUMN] data.input_kind={kind.kind}, or use another model.preset."
        )
    if settings.target_kind in ("text", "mask"):
        raise UserError(f"model=pretrained cannot learn a target of the kind {settings.target_kind}.")
    for key in ("tokenizer", "vocabulary_size"):
        if getattr(settings, key) is not None:
            raise UserError(f"{preset.name} brings its own vocabulary. Leave out data.{key}.")
    if preset.tokenizer and preset.token_limit(settings.max_tokens, len(inputs)) < 3:
        raise UserError(f"data.max_tokens={settings.max_tokens} leaves no room between the special tokens.")
    if preset.pixels and preset.pixels.is_fixed and settings.image_size not in (None, preset.pixels.size):
        raise UserError(
            f"{preset.name} takes only images of {preset.pixels.size}. Leave out data.image_size."
        )
