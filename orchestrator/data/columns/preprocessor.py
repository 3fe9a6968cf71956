"""Turns a user's columns into the arrays of a batch, the same way in training and in prediction."""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.cache.arrays import ArrayRows, Arrays
from orchestrator.data.columns.base import Column, Encoded, Oddities, report_rows
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.lists import ArrayColumn
from orchestrator.data.columns.numeric import NumberTarget, Parsed, VectorColumn
from orchestrator.data.columns.records import Records
from orchestrator.data.columns.registry import column_as_json, column_from_json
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
    target_column: Column | None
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
        """The columns that `encode` takes, which with a preparation step are those before it."""
        if self.transform is None:
            return self.kinds
        others = {*self.targets, *self._weights} - set(self.inputs)
        return {name: kind for name, kind in self.transform.kinds.items() if name not in others}

    @property
    def target(self) -> str | None:
        return self.target_column.name if self.target_column else None

    @property
    def classes(self) -> list[str]:
        return self.target_column.classes if self.target_column else []

    @property
    def targets(self) -> list[str]:
        """All the columns of the target. `target` is the first."""
        return self.target_column.sources if self.target_column else []

    @property
    def target_mean(self) -> Any:
        """A float, or a list of them for a target of several numbers. So is `target_scale`."""
        return _one_or_all(self.target_column.mean) if isinstance(self.target_column, NumberTarget) else 0.0

    @property
    def target_scale(self) -> Any:
        return _one_or_all(self.target_column.scale) if isinstance(self.target_column, NumberTarget) else 1.0

    @property
    def tokenizer(self) -> AnyTokenizer | None:
        texts = (column for column in (*self.columns, self.target_column) if isinstance(column, TextColumn))
        return next((column.tokenizer for column in texts), None)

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
        """Equal for preprocessors that do the same."""
        settings = json.dumps(self._as_json(), sort_keys=True).encode()
        return hashlib.sha256(settings + (self.tokenizer.model if self.tokenizer else b"")).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preprocessor) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def needed_columns(self, with_target: bool) -> list[str]:
        return list(dict.fromkeys([*self.inputs, *(self.targets if with_target else [])]))

    @property
    def stored_columns(self) -> list[str]:
        """All that training reads: the inputs, the target and the weight."""
        return list(dict.fromkeys([*self.needed_columns(with_target=True), *self._weights]))

    def encode(self, raw: Any, with_target: bool = False) -> ArrayRows:
        """Rows in memory: a table, a dict of columns, a list of dicts, or the cells of the only input."""
        only = self._array_input()
        shape = [length or 0 for length in only.field().shape] if only else []
        table = raw_input.memory_table(raw, list(self.raw_kinds), shape)
        chunk = numbered(
            flat_table(table, replace(self.reading, wanted=self._raw_columns(with_target))),
            Origin("the input"),
        )
        raw_input.require_columns(chunk, self._raw_columns(with_target), self.needed_columns(with_target))
        if bad_rows := self._readable(chunk)[0].rejected:
            raise UserError(f"{bad_rows[0]}\nMend or remove that row.")
        prepared = self.transformed(chunk)
        if len(prepared) != len(chunk):
            raise UserError(
                f"data.transform turned {len(chunk):,} rows into {len(prepared):,}, "
                "so they cannot be matched with their results.\n"
                "Predict from a file, which gives the rows that the step leaves."
            )
        encoded = self.encode_chunk(prepared, with_target, strict=self.inputs)
        if encoded.rejected:
            raise UserError(f"{encoded.rejected[0]}\nMend or remove that row.")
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
        oddities, skipped = Oddities(), list[BadRow]()
        options = replace(self.reading, wanted=self._raw_columns(with_target), target=self.target)
        if options.encoding:
            # The key describes the training files. Another file may be Unicode, and has no key to say so.
            options = replace(options, encoding=None, guesses=[options.encoding])
        only, origin = self._array_input(), None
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
            if skipped and not self.skips_bad_rows:
                raise UserError(f"{skipped[0]}\nMend or remove that row.")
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
        return self.transform.apply(chunk) if self.transform else chunk

    def encode_chunk(self, chunk: Chunk, with_target: bool, strict: Collection[str] = ()) -> EncodedChunk:
        """Columns named in `strict` reject a cell that they cannot read. Others count it as missing."""
        oddities, wanted = Oddities(), self.needed_columns(with_target)
        if with_target and self._weights and not names.find(self._weights, chunk.table.column_names):
            # Only in rows to evaluate: training requires the column.
            chunk = replace(
                chunk, table=chunk.table.append_column(self._weights[0], pa.repeat(1, len(chunk)))
            )
            oddities.note(
                chunk, self._weights[0], {"is not there, and counts as 1": np.ones(len(chunk), bool)}
            )
        chunk = chunk.select(self.stored_columns if with_target else wanted)
        keys = {
            key: self._columns_by_key[key]
            for key in (self.fields if with_target else input_fields(self.fields))
        }
        arrays: Arrays = {}
        rejected: dict[int, str] = {}
        for key, columns in keys.items():
            parts: list[Encoded] = [column.encode(column.cells(chunk)) for column in columns]
            arrays[key] = parts[0].values if len(parts) == 1 else np.hstack([part.fixed for part in parts])
            for column, part in zip(columns, parts, strict=True):
                doubtful = part.doubtful if column.name in strict else {}
                rejected = doubtful | part.rejected | rejected
                for rows in part.odd.values():
                    rows[list(doubtful)] = False
                oddities.note(chunk, column.name, part.odd)
                report_rows(column.name, part.odd)
        kept = np.ones(len(chunk), bool)
        kept[list(rejected)] = False
        if rejected:
            arrays = {key: array[kept] for key, array in arrays.items()}
        bad_rows = [chunk.bad_row(row, rejected[row]) for row in sorted(rejected)]
        return EncodedChunk(arrays, kept, bad_rows, oddities)

    def decode_text(self, ids: Iterable[Sequence[int]]) -> list[str]:
        """The text of each row of ids, up to its first END."""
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
        options = stored["tokenizer"]
        tokenizer = options and Tokenizer((folder / _TOKENIZER_FILE).read_bytes(), **options)
        preset = None
        if described := stored["preset"]:
            file = (folder / _PRESET_TOKENIZER_FILE).read_bytes() if described["tokenizer"] else b""
            preset = Preset.from_json(described, file)
            tokenizer = preset.tokenizer

        column = partial(column_from_json, tokenizer=tokenizer, has_preset=bool(preset))
        return cls(
            [column(values) for values in stored["columns"]],
            stored["target"] and column(stored["target"]),
            ReadOptions(**stored["reading"]),
            stored["transform"] and Transform(**stored["transform"]),
            stored["skips_bad_rows"],
            stored["weight"] and column(stored["weight"]),
            preset,
        )

    def _readable(self, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        """Reject the rows that the preparation step could not be given. Also returns which rows are left."""
        is_readable = np.ones(len(chunk), bool)
        if not (reasons := self.transform.unreadable(chunk) if self.transform else {}):
            return chunk, is_readable
        bad_rows = [chunk.bad_row(row, reasons[row]) for row in sorted(reasons)]
        is_readable[list(reasons)] = False
        return replace(chunk.where(is_readable), rejected=[*chunk.rejected, *bad_rows]), is_readable

    def _as_json(self) -> dict[str, Any]:
        return {
            "columns": [column_as_json(column) for column in self.columns],
            "target": self.target_column and column_as_json(self.target_column),
            "weight": self.weight_column and column_as_json(self.weight_column),
            "tokenizer": {"foreign": self.tokenizer.foreign}
            if isinstance(self.tokenizer, Tokenizer)
            else None,
            "reading": dataclasses.asdict(self.reading),
            "transform": self.transform and dataclasses.asdict(self.transform),
            "skips_bad_rows": self.skips_bad_rows,
            "preset": self.preset and self.preset.as_json(),
        }

    @cached_property
    def _columns_by_key(self) -> dict[str, list[Column]]:
        """Numbers share one array of a batch, and so do categories. Every other column has its own."""
        keys: dict[str, list[Column]] = {}
        seen = Counter[str]()
        for column in self.columns:
            key: str = column.field().kind
            if key == "array":
                taken = (TARGET, "numbers", "categories", *[WEIGHT] * len(self._weights))
                key = column.name + "_array" * (column.name in taken)
            elif key == "tokens" or (key == "image" and seen[key]):
                key = f"{column.kind}_{seen[column.kind]}"
            seen[column.kind] += 1
            keys.setdefault(key, []).append(column)
        others = {TARGET: self.target_column, WEIGHT: self.weight_column}
        return keys | {key: [column] for key, column in others.items() if column}

    @property
    def _weights(self) -> list[str]:
        return self.weight_column.sources if self.weight_column else []

    def _raw_columns(self, with_target: bool) -> list[str]:
        """A target that the preparation step makes is not one of them."""
        given = (name for name in self.targets if self.transform is None or name in self.transform.kinds)
        return [*self.raw_kinds, *(given if with_target else ())]

    def _array_input(self) -> Column | None:
        """The only input, if it is one that an image folder or an array can give."""
        only = self.columns[0] if len(self.columns) == 1 and self.transform is None else None
        return only if isinstance(only, ImageColumn | ArrayColumn | VectorColumn) else None


def _one_or_all(values: Sequence[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else list(values)
