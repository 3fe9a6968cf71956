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
_FIRST_SECOND = -62_135_596_800
_LAST_SECOND = 253_402_300_799
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6}


def flat_columns(schema: pa.Schema, options: ReadOptions) -> list[tuple[str, ...]]:
    """Return the path of field names to each column. A struct's fields are columns of their own.

    A struct stays whole if it holds an image, or is asked for by its own name.
    """
    wanted = set(map(folded, options.wanted))

    def paths(member: pa.Field, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        path = (*above, member.name)
        kind = member.type
        is_whole = options.keeps_structs or folded(".".join(path)) in wanted
        if is_whole or not pa.types.is_struct(kind) or not len(kind) or kind.get_field_index("bytes") >= 0:
            yield path
        else:
            for inner in kind:
                yield from paths(inner, path)

    return [path for member in schema for path in paths(member, ())]


def flat_table(table: pa.Table, options: ReadOptions, file: str = "the input") -> pa.Table:
    paths = flat_columns(table.schema, options)
    columns = [cells_at(table, path, file) for path in paths]
    return pa.table(columns, header_names(list(map(".".join, paths)), file))


def cells_at(rows: pa.Table | pa.RecordBatch, path: Sequence[str], file: str) -> pa.Array:
    """Return the column at a path of field names, in a type and with values that all of Arrow can handle."""
    top, *inner = path
    if len(rows.schema.get_all_field_indices(top)) > 1:
        raise UserError(f"{file} has two columns named {tidy(top)}.\nRename one of them.")
    cells = rows[top]
    if inner:
        cells = pc.struct_field(cells, inner)
    plain = _without_views(cells.type)
    if plain == cells.type:
        return _without_impossible_dates(cells)
    if "list_view" in str(cells.type):
        return pa.array(cells.to_pylist(), plain)  # Arrow's cast of list views gives wrong offsets
    return cells.cast(plain)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Replace views in a type. Polars writes text as views, which many of Arrow's functions do not take."""
    if is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        inner = _without_views(kind.value_type)
        if is_list(kind) and inner == kind.value_type:
            return kind
        return pa.large_list(inner)
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_without_views(member.type)) for member in kind])
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    return kind


def _without_impossible_dates(cells: pa.Array) -> pa.Array:
    """Make dates beyond the years 1 to 9999 missing. Databases write such a date for "never"."""
    if pa.types.is_date32(cells.type):
        ticks = cells.cast(pa.int32())
        per_second = 1 / 86_400
    elif pa.types.is_timestamp(cells.type) and cells.type.unit in _TICKS_PER_SECOND:
        ticks = cells.cast(pa.int64())
        per_second = _TICKS_PER_SECOND[cells.type.unit]
    else:
        return cells
    first = int(_FIRST_SECOND * per_second)
    last = int(_LAST_SECOND * per_second)
    beyond = pc.or_(pc.less(ticks, first), pc.greater(ticks, last))
    if pc.any(beyond).as_py():
        return pc.if_else(beyond, None, cells)
    return cells


def class_names_of(schema: pa.Schema) -> dict[str, list[str]]:
    return class_names_in((schema.metadata or {}).get(b"huggingface"))


def class_names_in(info: bytes | None) -> dict[str, list[str]]:
    """Return each ClassLabel's names by its dotted column, from the description that Hugging Face writes."""

    def walk(feature: Any, name: str) -> Iterator[tuple[str, list[str]]]:
        if isinstance(feature, list) and feature:
            yield from walk(feature[0], name)
        elif not isinstance(feature, dict):
            return
        elif feature.get("_type") == "ClassLabel":
            yield name, list(map(str, feature.get("names") or ()))
        elif "_type" in feature:
            yield from walk(feature.get("feature"), name)
        else:
            for inner, member in feature.items():
                yield from walk(member, f"{name}.{inner}".lstrip("."))

    try:
        described = json.loads(info or b"{}")
        return {tidy(name): labels for name, labels in walk(described.get("info", described)["features"], "")}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
