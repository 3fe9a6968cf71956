"""Tables with types of their own, as Parquet and Arrow files hold them: nested fields and class names."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.read.tables.arrays import is_list
from orchestrator.data.read.tables.names import folded, header_names, tidy
from orchestrator.data.read.tables.pieces import ReadOptions
from orchestrator.errors import UserError

# Seconds from 1970 to the years 1 and 10000. Python's dates lie between them.
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6}


def flat_columns(schema: pa.Schema, options: ReadOptions) -> list[tuple[str, ...]]:
    """The path of field names to each column. A struct's fields are columns of their own.

    A struct stays whole if it holds an image, or is asked for by its own name.
    """
    wanted = set(map(folded, options.wanted))

    def paths(member: pa.Field, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        path, kind = (*above, member.name), member.type
        is_whole = options.keeps_structs or folded(".".join(path)) in wanted
        if is_whole or not pa.types.is_struct(kind) or not len(kind) or kind.get_field_index("bytes") >= 0:
            yield path
        else:
            for inner in kind:
                yield from paths(inner, path)

    return [path for member in schema for path in paths(member, ())]


def flat_table(table: pa.Table, options: ReadOptions, file: str = "the input") -> pa.Table:
    paths = flat_columns(table.schema, options)
    columns = [without_impossible_dates(cells_at(table, path, file)) for path in paths]
    return pa.table(columns, header_names(list(map(".".join, paths)), file))


def cells_at(rows: pa.Table | pa.RecordBatch, path: Sequence[str], file: str) -> pa.Array:
    if len(rows.schema.get_all_field_indices(path[0])) > 1:
        raise UserError(f"{file} has two columns named {tidy(path[0])}.\nRename one of them.")
    cells = pc.struct_field(rows[path[0]], list(path[1:])) if path[1:] else rows[path[0]]
    if (plain := _without_views(cells.type)) == cells.type:
        return cells
    # Arrow's cast of list views gives wrong offsets.
    return pa.array(cells.to_pylist(), plain) if "list_view" in str(cells.type) else cells.cast(plain)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars writes text as views, which many of Arrow's functions do not take."""
    if is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        inner = _without_views(kind.value_type)
        return kind if is_list(kind) and inner == kind.value_type else pa.large_list(inner)
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_without_views(member.type)) for member in kind])
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def without_impossible_dates(cells: pa.Array) -> pa.Array:
    """Databases write "never" as a date beyond the year 9999. Such a cell becomes a missing one."""
    if pa.types.is_date32(cells.type):
        ticks, per_second = cells.cast(pa.int32()), 1 / 86_400
    elif pa.types.is_timestamp(cells.type) and cells.type.unit in _TICKS_PER_SECOND:
        ticks, per_second = cells.cast(pa.int64()), _TICKS_PER_SECOND[cells.type.unit]
    else:
        return cells
    first, last = int(_FIRST_SECOND * per_second), int(_LAST_SECOND * per_second)
    beyond = pc.or_(pc.less(ticks, first), pc.greater(ticks, last))
    return pc.if_else(beyond, None, cells) if pc.any(beyond).as_py() else cells


def class_names_in(info: bytes | None) -> dict[str, list[str]]:
    """Each ClassLabel's names by its dotted column, from the description that Hugging Face writes."""

    def walk(feature: Any, name: str) -> Iterator[tuple[str, list[str]]]:
        if isinstance(feature, list) and feature:
            yield from walk(feature[0], name)
        elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            yield name, list(map(str, feature.get("names") or ()))
        elif isinstance(feature, dict) and "_type" in feature:
            yield from walk(feature.get("feature"), name)
        elif isinstance(feature, dict):
            for inner, member in feature.items():
                yield from walk(member, f"{name}.{inner}".lstrip("."))

    try:
        described = json.loads(info or b"{}")
        return {tidy(name): labels for name, labels in walk(described.get("info", described)["features"], "")}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
