"""Turns a user's columns into the arrays of a batch, the same way in training and in prediction."""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache.arrays import ArrayRows, Arrays
from orchestrator.data.columns.base import Column, Oddities, report_rows
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.lists import ArrayColumn
from orchestrator.data.columns.numeric import Parsed, VectorColumn
from orchestrator.data.columns.preset_images import PresetImageColumn
from orchestrator.data.columns.records import Records
from orchestrator.data.columns.registry import COLUMN_TYPES, TARGET_TYPES, column_as_json, column_from_json
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import AnyTokenizer, TextColumn, Tokenizer
from orchestrator.data.columns.transform import Transform
from orchestrator.data.fields import TARGET, WEIGHT, Field, input_fields
from orchestrator.data.presets.preset import Preset
from orchestrator.data.read.sources import raw_input
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.pieces import BadRow, Chunk, Origin, ReadOptions, numbered
from orchestrator.data.read.tables.typed import flat_table
from orchestrator.errors import UserError
from orchestrator.files import write_atomically, write_versioned
from orchestrator.store import migrations
from orchestrator.terminal import count, warn

_PRESET_TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_FILE = "tokenizer.model"
SETTINGS_FILE = "preprocessor.json"


@dataclass(frozen=True)
class EncodedChunk:
    """The arrays of the rows that are `kept`. The others are in `rejected`."""

    arrays: Arrays
    kept: np.ndarray
    rejected: list[BadRow]
    oddities: Oddities


@dataclass(frozen=True, eq=False)
class Preprocessor:
    columns: Sequence[Column]
    target_column: Target | None
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    transform: Transform | None = None
    skips_bad_rows: bool = False
    weight_column: Column | None = None
    preset: Preset | None = None  # the pretrained encoder that the columns are made for

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def kinds(self) -> dict[str, str]:
        return {column.name: column.kind for column in self.columns}

    @property
    def raw_kinds(self) -> dict[str, str]:
        """Return the kinds of the columns that `encode` takes.

        With a preparation step, they are those before it.
        """
        if self.transform is None:
            return self.kinds
        others = {*self.targets, *self._weights} - set(self.inputs)
        return {name: kind for name, kind in self.transform.kinds.items() if name not in others}

    @property
    def target(self) -> str | None:
        return self.target_column.name if self.target_column else None

    @property
    def classes(self) -> list[str]:
        return self._target.classes

    @property
    def targets(self) -> list[str]:
        """Return all the columns of the target. `target` is the first."""
        return self.target_column.sources if self.target_column else []

    @property
    def target_mean(self) -> Any:
        """Return a float, or a list of them for a target of several numbers, as `target_scale` does."""
        return self._target.mean_and_scale[0]

    @property
    def target_scale(self) -> Any:
        return self._target.mean_and_scale[1]

    @property
    def tokenizer(self) -> AnyTokenizer | None:
        for column in (*self.columns, self.target_column):
            if isinstance(column, TextColumn):
                return column.tokenizer
        return None

    @cached_property
    def fields(self) -> dict[str, Field]:
        fields = {}
        for key, columns in self._columns_by_key.items():
            parts = [column.field() for column in columns]
            fields[key] = parts[0]
            if len(parts) > 1:
                width = sum(part.shape[0] or 0 for part in parts)
                sizes = tuple(size for part in parts for size in part.sizes)
                fields[key] = replace(parts[0], shape=(width,), sizes=sizes)
        return fields

    @cached_property
    def digest(self) -> str:
        """Return a hash that is equal for preprocessors that do the same."""
        settings = json.dumps(self._as_json(), sort_keys=True).encode()
        return hashlib.sha256(settings + (self.tokenizer.model if self.tokenizer else b"")).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preprocessor) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def needed_columns(self, with_target: bool) -> list[str]:
        if with_target:
            return list(dict.fromkeys(self.inputs + self.targets))
        return self.inputs

    @property
    def stored_columns(self) -> list[str]:
        """Return all that training reads: the inputs, the target and the weight."""
        return list(dict.fromkeys([*self.needed_columns(with_target=True), *self._weights]))

    def encode(self, raw: Any, with_target: bool = False) -> ArrayRows:
        """Encode a table, a dict of columns, a list of dicts, or the cells of the only input."""
        shape = []
        if only := self._array_input():
            shape = [length or 0 for length in only.field().shape]
        table = raw_input.memory_table(raw, list(self.raw_kinds), shape)
        wanted = self._raw_columns(with_target)
        chunk = numbered(flat_table(table, replace(self.reading, wanted=wanted)), Origin("the input"))
        raw_input.require_columns(chunk, wanted, self.needed_columns(with_target))
        _refuse(self._readable(chunk)[0].rejected)
        prepared = self.transformed(chunk)
        if len(prepared) != len(chunk):
            raise UserError(
                f"data.transform turned {len(chunk):,} rows into {len(prepared):,}, "
                "so they cannot be matched with their results.\n"
                "Predict from a file, which gives the rows that the step leaves."
            )
        encoded = self.encode_chunk(prepared, with_target, strict=self.inputs)
        _refuse(encoded.rejected)
        for sentence in encoded.oddities.sentences():
            warn(sentence)
        return ArrayRows(encoded.arrays)

    def read(
        self, path: str | os.PathLike[str], with_target: bool = False
    ) -> Iterator[tuple[pa.Table, ArrayRows]]:
        """Stream a file, a folder, a glob or an address: its good rows' own columns beside their encoding."""
        for piece in self.records(path, with_target):
            if piece.kept.any():
                yield piece.chunk.where(piece.kept).table, piece.rows

    def records(self, path: str | os.PathLike[str], with_target: bool = False) -> Iterator[Records]:
        """Stream the same with the bad rows. Raises `UserError` at one, unless such rows are skipped."""
        oddities = Oddities()
        skipped = list[BadRow]()
        options = replace(self.reading, wanted=self._raw_columns(with_target), target=self.target)
        if options.encoding:
            # The key describes the training files. Another file may be Unicode, and has no key to say so.
            options = replace(options, encoding=None, guesses=[options.encoding])
        only = self._array_input()
        origin = None
        # The file may be the run's own, so a column whose stray cells are not on record cannot refuse any.
        strict = [
            column.name
            for column in self.columns
            if not (isinstance(column, Parsed) and column.strays is None and column.marks_missing)
        ]
        array_input = only.name if only else None
        chunks = raw_input.file_chunks(
            os.fspath(path), options, array_input, keeps_empty_rows=not with_target
        )
        for whole in chunks:
            chunk, is_readable = self._readable(whole)
            if chunk.origin != origin and len(chunk):
                origin = chunk.origin
                raw_input.require_columns(chunk, options.wanted, self.needed_columns(with_target))
            prepared = self.transformed(chunk)
            encoded = self.encode_chunk(prepared, with_target, strict)
            skipped += [*chunk.rejected, *encoded.rejected]
            if not self.skips_bad_rows:
                _refuse(skipped)
            oddities += encoded.oddities
            if len(prepared) == len(chunk):
                kept = is_readable.copy()
                kept[is_readable] = encoded.kept
                yield Records(whole, kept, ArrayRows(encoded.arrays))
            else:
                # The step chooses its own rows, so the output follows those and not the file's.
                yield Records(replace(prepared, rejected=()), encoded.kept, ArrayRows(encoded.arrays))
        for sentence in oddities.sentences():
            warn(sentence)
        if skipped:
            warn(f"Skipped {count(len(skipped), 'bad row')}, as in training. The first is {skipped[0]}")

    def transformed(self, chunk: Chunk) -> Chunk:
        if self.transform:
            return self.transform.apply(chunk)
        return chunk

    def encode_chunk(self, chunk: Chunk, with_target: bool, strict: Collection[str] = ()) -> EncodedChunk:
        """Encode a chunk. Columns in `strict` reject a cell that they cannot read, and others fill it in."""
        oddities = Oddities()
        if with_target:
            chunk = self._with_weights(chunk, oddities).select(self.stored_columns)
            fields = self.fields
        else:
            chunk = chunk.select(self.inputs)
            fields = input_fields(self.fields)
        arrays: Arrays = {}
        rejected: dict[int, str] = {}
        for key in fields:
            parts = []
            for column in self._columns_by_key[key]:
                part = column.encode(column.cells(chunk))
                parts.append(part)
                rejected = part.rejected | rejected
                if column.name in strict:
                    rejected = part.doubtful | rejected
                    for rows in part.odd.values():
                        rows[list(part.doubtful)] = False
                oddities.note(chunk, column.name, part.odd)
                report_rows(column.name, part.odd)
            if len(parts) == 1:
                arrays[key] = parts[0].values
            else:
                arrays[key] = np.hstack([part.fixed for part in parts])
        kept, bad_rows = _sorted_out(chunk, rejected)
        if rejected:
            arrays = {key: array[kept] for key, array in arrays.items()}
        return EncodedChunk(arrays, kept, bad_rows, oddities)

    def decode_text(self, ids: Iterable[Sequence[int]]) -> list[str]:
        """Return the text of each row of ids, up to its first END."""
        if self.tokenizer is None:
            raise UserError("This run's data has no text columns, so it has no vocabulary.")
        return self.tokenizer.decode(ids)

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            name = _PRESET_TOKENIZER_FILE if self.preset else _TOKENIZER_FILE
            write_atomically(folder / name, self.tokenizer.model)
        write_versioned(folder / SETTINGS_FILE, migrations.PREPROCESSOR.version, self._as_json())

    @classmethod
    def load(cls, folder: Path) -> "Preprocessor":
        stored = migrations.PREPROCESSOR.read(folder / SETTINGS_FILE)
        types = COLUMN_TYPES
        tokenizer: AnyTokenizer | None = None
        preset = transform = None
        if options := stored["tokenizer"]:
            tokenizer = Tokenizer((folder / _TOKENIZER_FILE).read_bytes(), **options)
        if described := stored["preset"]:
            file = (folder / _PRESET_TOKENIZER_FILE).read_bytes() if described["tokenizer"] else b""
            preset = Preset.from_json(described, file)
            tokenizer = preset.tokenizer
            types = [*types, PresetImageColumn]
        if stored["transform"]:
            transform = Transform(**stored["transform"])
        return cls(
            [column_from_json(column, types, tokenizer) for column in stored["columns"]],
            column_from_json(stored["target"], TARGET_TYPES.values(), tokenizer),
            ReadOptions(**stored["reading"]),
            transform,
            stored["skips_bad_rows"],
            column_from_json(stored["weight"], types, tokenizer),
            preset,
        )

    def _with_weights(self, chunk: Chunk, oddities: Oddities) -> Chunk:
        """Give each row the weight 1 if the column is missing. That is allowed only in rows to evaluate."""
        for name in self._weights:
            if not names.find([name], chunk.table.column_names):
                chunk = replace(chunk, table=chunk.table.append_column(name, pa.repeat(1, len(chunk))))
                oddities.note(chunk, name, {"is not there, and counts as 1": np.ones(len(chunk), bool)})
        return chunk

    def _readable(self, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        """Reject the rows that the preparation step could not be given, and mark those that are left."""
        reasons = self.transform.unreadable(chunk) if self.transform else {}
        is_readable, bad_rows = _sorted_out(chunk, reasons)
        if bad_rows:
            chunk = replace(chunk.where(is_readable), rejected=[*chunk.rejected, *bad_rows])
        return chunk, is_readable

    def _as_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "columns": list(map(column_as_json, self.columns)),
            "target": column_as_json(self.target_column),
            "weight": column_as_json(self.weight_column),
            "tokenizer": None,
            "reading": dataclasses.asdict(self.reading),
            "transform": None,
            "skips_bad_rows": self.skips_bad_rows,
            "preset": None,
        }
        if isinstance(self.tokenizer, Tokenizer):
            stored["tokenizer"] = {"foreign": self.tokenizer.foreign}
        if self.transform:
            stored["transform"] = dataclasses.asdict(self.transform)
        if self.preset:
            stored["preset"] = self.preset.as_json()
        return stored

    @cached_property
    def _columns_by_key(self) -> dict[str, list[Column]]:
        """Group the columns by their array in a batch. Numbers share one, and so do categories."""
        keys: dict[str, list[Column]] = {}
        seen = Counter[str]()
        for column in self.columns:
            key: str = column.field().kind
            if key == "array":
                key = column.name
                if key in (TARGET, "numbers", "categories") or (key == WEIGHT and self.weight_column):
                    key += "_array"
            elif key == "tokens" or (key == "image" and seen[key]):
                key = f"{column.kind}_{seen[column.kind]}"
            seen[column.kind] += 1
            keys.setdefault(key, []).append(column)
        others = {TARGET: self.target_column, WEIGHT: self.weight_column}
        return keys | {key: [column] for key, column in others.items() if column}

    @property
    def _weights(self) -> list[str]:
        return self.weight_column.sources if self.weight_column else []

    @property
    def _target(self) -> Target:
        """Return the target, or without one the base of all, which has no classes and no scale."""
        return self.target_column or Target("")

    def _raw_columns(self, with_target: bool) -> list[str]:
        """Return the columns to read. A target that the preparation step makes is not one of them."""
        columns = list(self.raw_kinds)
        if with_target:
            columns += [name for name in self.targets if not self.transform or name in self.transform.kinds]
        return columns

    def _array_input(self) -> Column | None:
        """Return the only input, if it is one that an image folder or an array can give."""
        match self.columns:
            case [ImageColumn() | ArrayColumn() | VectorColumn() as only] if not self.transform:
                return only
        return None


def _sorted_out(chunk: Chunk, reasons: dict[int, str]) -> tuple[np.ndarray, list[BadRow]]:
    """Mark the rows that have no reason against them, and list the others."""
    kept = np.ones(len(chunk), bool)
    kept[list(reasons)] = False
    return kept, [chunk.bad_row(row, reasons[row]) for row in sorted(reasons)]


def _refuse(bad_rows: Sequence[BadRow]) -> None:
    if bad_rows:
        raise UserError(f"{bad_rows[0]}\nMend or remove that row.")
