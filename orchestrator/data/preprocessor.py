"""Turns a user's columns into the arrays of a batch, the same way in training and in prediction."""

import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data import names
from orchestrator.data.arrays import table_of, to_arrow
from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.labels import CategoryColumn, ClassTarget
from orchestrator.data.columns.lists import ArrayColumn, TokensColumn
from orchestrator.data.columns.numeric import DateColumn, NumberColumn, NumberTarget, VectorColumn
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.download import fetched, is_address
from orchestrator.data.fields import TARGET, Field
from orchestrator.data.locate import list_files, read_files
from orchestrator.data.oddities import Oddities
from orchestrator.data.pieces import BadRow, Chunk, Origin, ReadOptions, numbered
from orchestrator.data.store import ArrayRows, Arrays
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.data.transform import Transform
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_atomically, write_versioned
from orchestrator.terminal import warn

FORMAT = 1
_SETTINGS_FILE, _TOKENIZER_FILE = "preprocessor.json", "tokenizer.model"
_INPUT_TYPES = (
    NumberColumn,
    DateColumn,
    VectorColumn,
    CategoryColumn,
    TextColumn,
    TokensColumn,
    ImageColumn,
    ArrayColumn,
)
_COLUMN_TYPES: dict[str, type[Column]] = {
    column.kind: column for column in (*_INPUT_TYPES, ClassTarget, NumberTarget)
}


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
        return {name: kind for name, kind in self.transform.kinds.items() if name != self.target}

    @property
    def target(self) -> str | None:
        return self.target_column.name if self.target_column else None

    @property
    def classes(self) -> list[str]:
        return list(self.target_column.values) if isinstance(self.target_column, ClassTarget) else []

    @property
    def target_mean(self) -> Any:
        """A float, or a list of them for a target of several numbers. So is `target_scale`."""
        return _one_or_all(self.target_column.mean) if isinstance(self.target_column, NumberTarget) else 0.0

    @property
    def target_scale(self) -> Any:
        return _one_or_all(self.target_column.scale) if isinstance(self.target_column, NumberTarget) else 1.0

    @property
    def tokenizer(self) -> Tokenizer | None:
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
        return list(dict.fromkeys([*self.inputs, *([self.target] if with_target and self.target else [])]))

    def encode(self, raw: Any, with_target: bool = False) -> ArrayRows:
        """Rows in memory: a table, a dict of columns, a list of dicts, or the cells of the only input."""
        chunk = numbered(self._as_table(raw), Origin("the input"))
        prepared = self.transform.apply(chunk) if self.transform else chunk
        if len(prepared) != len(chunk):
            raise UserError(
                f"data.transform turned {len(chunk):,} rows into {len(prepared):,}, so they cannot be "
                "matched with their results.\nPredict from a file, which gives the rows that the step leaves."
            )
        encoded = self.encode_chunk(prepared, with_target)
        if encoded.rejected:
            raise UserError(f"{encoded.rejected[0].place}: {encoded.rejected[0].reason}.")
        for sentence in encoded.oddities.sentences():
            warn(sentence)
        return ArrayRows(encoded.arrays)

    def read(
        self, path: str | os.PathLike[str], with_target: bool = False
    ) -> Iterator[tuple[pa.Table, ArrayRows]]:
        """Stream a file, a folder, a glob or an address: its own columns beside their encoding."""
        oddities, skipped = Oddities(), list[BadRow]()
        for chunk in self._chunks(os.fspath(path), with_target):
            prepared = self.transform.apply(chunk) if self.transform else chunk
            encoded = self.encode_chunk(prepared, with_target)
            skipped += [*chunk.rejected, *encoded.rejected]
            if skipped and not self.skips_bad_rows:
                raise UserError(f"{skipped[0].place}: {skipped[0].reason}.\nMend or remove that row.")
            oddities += encoded.oddities
            if encoded.kept.any():
                own = chunk if len(prepared) == len(chunk) else prepared
                yield own.where(encoded.kept).table, ArrayRows(encoded.arrays)
        for sentence in oddities.sentences():
            warn(sentence)
        if skipped:
            warn(
                f"{len(skipped):,} bad row(s) were skipped, as in training. "
                f"{skipped[0].place}: {skipped[0].reason}."
            )

    def encode_chunk(self, chunk: Chunk, with_target: bool) -> EncodedChunk:
        chunk = chunk.select(self.needed_columns(with_target))
        keys = {key: columns for key, columns in self._columns_by_key.items() if with_target or key != TARGET}
        arrays: Arrays = {}
        rejected: dict[int, str] = {}
        oddities = Oddities()
        for key, columns in keys.items():
            parts: list[Encoded] = [column.encode(chunk.column(column.name)) for column in columns]
            arrays[key] = parts[0].values if len(parts) == 1 else np.hstack([part.fixed for part in parts])
            for column, part in zip(columns, parts, strict=True):
                rejected = part.rejected | rejected
                oddities.note(chunk, column.name, part.odd)
        kept = np.ones(len(chunk), bool)
        kept[list(rejected)] = False
        if rejected:
            arrays = {key: array[kept] for key, array in arrays.items()}
        return EncodedChunk(
            arrays, kept, [chunk.bad_row(row, rejected[row]) for row in sorted(rejected)], oddities
        )

    def decode_text(self, ids: Iterable[Sequence[int]]) -> list[str]:
        """The text of each row of ids, up to its first END."""
        if self.tokenizer is None:
            raise UserError("This run's data has no text columns, so it has no vocabulary.")
        return self.tokenizer.decode(ids)

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            write_atomically(folder / _TOKENIZER_FILE, self.tokenizer.model)
        write_versioned(folder / _SETTINGS_FILE, FORMAT, self._as_json())

    @classmethod
    def load(cls, folder: Path) -> "Preprocessor":
        stored = read_versioned(folder / _SETTINGS_FILE, FORMAT)
        tokenizer = stored["tokenizer"] and Tokenizer(
            (folder / _TOKENIZER_FILE).read_bytes(), **stored["tokenizer"]
        )

        def column(values: dict[str, Any]) -> Column:
            column_type = _COLUMN_TYPES[values.pop("kind")]
            return (
                TextColumn(**values, tokenizer=tokenizer)
                if column_type is TextColumn
                else column_type(**values)
            )

        return cls(
            [column(values) for values in stored["columns"]],
            stored["target"] and column(stored["target"]),
            ReadOptions(**stored["reading"]),
            stored["transform"] and Transform(**stored["transform"]),
            stored["skips_bad_rows"],
        )

    def _as_json(self) -> dict[str, Any]:
        def plain(column: Column) -> dict[str, Any]:
            keys = [field.name for field in dataclasses.fields(column) if field.name != "tokenizer"]
            return {key: getattr(column, key) for key in ("kind", *keys)}

        return {
            "columns": [plain(column) for column in self.columns],
            "target": self.target_column and plain(self.target_column),
            "tokenizer": self.tokenizer and {"foreign": self.tokenizer.foreign},
            "reading": dataclasses.asdict(self.reading),
            "transform": self.transform and dataclasses.asdict(self.transform),
            "skips_bad_rows": self.skips_bad_rows,
        }

    @cached_property
    def _columns_by_key(self) -> dict[str, list[Column]]:
        keys: dict[str, list[Column]] = {}
        for position, column in enumerate(self.columns):
            earlier = (
                sum(other.kind == column.kind for other in self.columns[:position])
                if column.kind in _NUMBERED
                else 0
            )
            key: str = column.field().kind
            if column.kind in _NUMBERED and (earlier or key != "image"):
                key = f"{column.kind}_{earlier}"
            elif key == "array":
                key = (
                    column.name
                    if column.name not in (TARGET, "numbers", "categories")
                    else f"{column.name}_array"
                )
            keys.setdefault(key, []).append(column)
        return keys | ({TARGET: [self.target_column]} if self.target_column else {})

    def _as_table(self, raw: Any) -> pa.Table:
        if isinstance(raw, Mapping):
            return table_of(raw, "the input")
        if hasattr(raw, "__arrow_c_stream__") and (hasattr(raw, "columns") or hasattr(raw, "schema")):
            return pa.table(raw)
        if isinstance(raw, str | bytes | os.PathLike):
            raw = [raw]
        if isinstance(raw, Sequence) and raw and isinstance(raw[0], Mapping):
            keys = {key: None for row in raw for key in row}
            return table_of({key: [row.get(key) for row in raw] for key in keys}, "the input")
        if len(self.inputs) == 1:
            return pa.table({self.inputs[0]: to_arrow(raw)})
        rows = list(raw)
        if any(
            isinstance(row, str) or not hasattr(row, "__len__") or len(row) != len(self.inputs)
            for row in rows
        ):
            raise UserError(f"Each row needs {len(self.inputs)} values: {', '.join(self.inputs)}.")
        return table_of({name: [row[at] for row in rows] for at, name in enumerate(self.inputs)}, "the input")

    def _chunks(self, location: str, with_target: bool) -> Iterator[Chunk]:
        wanted = self.needed_columns(with_target)
        if self.transform:
            wanted = [name for name in self.transform.kinds if with_target or name != self.target]
        options = replace(self.reading, wanted=wanted, target=self.target)
        remarks: list[str] = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            files = [fetched(location, Path(scratch))] if is_address(location) else list_files(location)
            for _, pieces in read_files(files, None, options, Path(scratch), remarks):
                for piece in pieces:
                    for chunk in piece.chunks():
                        yield from self._under_own_names(chunk).slices()
        for remark in remarks:
            warn(remark)

    def _under_own_names(self, chunk: Chunk) -> Chunk:
        """Images and arrays come as image or x, and label, whatever the run calls its columns."""
        present = chunk.table.column_names
        if present[:1] in (["image"], ["x"]) and present[1:] in ([], ["label"]) and len(self.inputs) == 1:
            own = self.needed_columns(with_target=True)
            if not self.transform and not names.find(own[:1], present) and self.columns[0].kind != "text":
                return replace(chunk, table=chunk.table.rename_columns(dict(zip(present, own, strict=False))))
        return chunk


_NUMBERED = ("text", "tokens", "image")


def _one_or_all(values: Sequence[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else list(values)
