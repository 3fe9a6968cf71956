"""What a `data.source` function of the user's may return, as pieces."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.compat.tf_data import last_batch_size
from orchestrator.config.user_code import import_object
from orchestrator.data.read.tables.arrays import (
    IMAGE,
    LABEL,
    by_column,
    is_number,
    is_table,
    is_tensor,
    looks_like_images,
    table_of,
    to_arrow,
)
from orchestrator.data.read.tables.pieces import (
    CHUNK_ROWS,
    PIECE_BYTES,
    Origin,
    Piece,
    memory_pieces,
    numbered,
    rows_within,
)
from orchestrator.data.read.tables.split_names import SPLIT_WORDS
from orchestrator.errors import UserError

# What tf.data.Dataset.cardinality() gives for a data set that repeats for ever.
_ENDLESS = -1
_KERAS_SPLITS = {2: ("train", "test"), 3: ("train", "validation", "test")}


def call_source(name: str, path: str | None, named: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the function gives for each split. It gets `data.path` if that is set, and `named`."""
    source = import_object(name)
    if callable(source):
        arguments = [path] if path else []
        try:
            inspect.signature(source).bind(*arguments, **named)
        except TypeError as error:
            if not named:
                raise UserError(
                    f"data.source={name} cannot be called with {'one' if path else 'no'} argument: {error}.\n"
                    "It must take data.path where that is set. "
                    f"Give other arguments as in data.source={{_target_:{name},NAME:VALUE}}."
                ) from None
            given = ", ".join(named)
            if path:
                given = f"data.path, {given}"
            raise UserError(
                f"data.source={name} cannot be called with {given}: {error}.\n"
                f"It takes {inspect.signature(source)}."
            ) from None
        source = source(*arguments, **copy.deepcopy(named))
    elif named:
        raise UserError(f"data.source={name} is no function, so it takes no arguments.\nGive only its name.")
    if isinstance(source, Mapping) and "train" in source and set(source) <= set(SPLIT_WORDS):
        return {SPLIT_WORDS[key]: rows for key, rows in source.items() if rows is not None}
    nested = isinstance(source, tuple) and all(isinstance(part, tuple) for part in source)
    if nested and len(source) in _KERAS_SPLITS:
        return dict(zip(_KERAS_SPLITS[len(source)], source, strict=True))
    return {"train": source}


def is_read_as_needed(rows: Any) -> bool:
    whole = isinstance(rows, Mapping | tuple | list | str) or hasattr(rows, "__array__") or is_table(rows)
    indexed = hasattr(rows, "__len__") and hasattr(rows, "__getitem__")
    return indexed and not whole and not is_stream(rows)


def is_stream(rows: Any) -> bool:
    """Return whether `fit` would go through the rows anew in each epoch."""
    return _is_tf_dataset(rows) or _gives_batches(rows)


def rows_left_out(rows: Any, name: str) -> int:
    """Return the most rows that a pass over a stream may leave out to keep its batches full."""
    if _is_tf_dataset(rows):
        return (_fixed_batch_size(rows, name) or 1) - 1
    sizes = {len(_batch_table(rows[index], name)) for index in (0, _batch_count(rows, name) - 1)}
    if len(sizes) == 1:
        return sizes.pop() - 1
    return 0


def drops_remainder(rows: Any, name: str) -> bool:
    return _is_tf_dataset(rows) and rows_left_out(rows, name) > 0


def items_table(items: Sequence[Any], name: str) -> pa.Table:
    """Return a table of single rows, each `(x, y)`, a dict, or an array."""
    return _batch_table(by_column([_named(item, name) for item in items]), name)


def function_pieces(stretches: Iterator[pa.Table], name: str) -> Iterator[Piece]:
    first = 1
    for table in stretches:
        yield from memory_pieces(numbered(table, Origin(name), first))
        first += len(table)


def function_tables(rows: Any, name: str) -> Iterator[pa.Table]:
    """Make one pass over a split's rows."""
    if _is_tf_dataset(rows):
        yield from _tf_tables(rows, name)
    elif _gives_batches(rows):
        yield from _batch_tables(rows, name)
    elif is_table(rows):
        yield pa.table(rows)
    elif isinstance(rows, list) or is_read_as_needed(rows):
        for start in range(0, len(rows), CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, len(rows))
            yield items_table([rows[index] for index in range(start, stop)], name)
    elif isinstance(rows, Mapping | tuple) or hasattr(rows, "__array__"):
        yield _batch_table(rows, name)
    else:
        raise UserError(
            f"data.source={name} returned {type(rows).__name__}.\n"
            "It must return (x, y), a dict of arrays, an Arrow table, a finite tf.data.Dataset, "
            "a PyDataset, or an object with a length and an index."
        )


def _named(rows: Any, name: str) -> dict[str, Any]:
    if isinstance(rows, Mapping):
        return dict(rows)
    if not isinstance(rows, tuple):
        return {"x": rows}
    if len(rows) not in (1, 2):
        raise UserError(
            f"data.source={name} gave a tuple of {len(rows)}.\nGive (x, y), or a dict that names each array."
        )
    if isinstance(rows[0], tuple):
        arrays = {f"x{index}": part for index, part in enumerate(rows[0])}
    else:
        arrays = _named(rows[0], name)
    if len(rows) == 2:
        arrays[LABEL] = rows[1]
    return arrays


def _batch_table(batch: Any, name: str) -> pa.Table:
    """Return a batch as a table. Arrays of numbers reach the model as they are, unlike images and text."""
    columns = {}
    hints = {}
    for key, values in _named(batch, name).items():
        column = to_arrow(values)
        if key in ("x", IMAGE) and looks_like_images(column):
            key = IMAGE
        elif is_tensor(column) or is_number(column.type):
            hints[key] = {"kind": "array"}
        columns[key] = column
    return table_of(columns, name, hints)


def _tf_tables(dataset: Any, name: str) -> Iterator[pa.Table]:
    if int(dataset.cardinality()) == _ENDLESS:
        raise UserError(
            f"data.source={name} returned a tf.data.Dataset that never ends.\nLeave out .repeat()."
        )
    specs = _named(dataset.element_spec, name)
    if not all(hasattr(spec, "shape") for spec in specs.values()):
        raise UserError(
            f"The elements of data.source={name} are nested.\nGive (x, y), or a flat dict of tensors."
        )
    # A batched data set has a first axis of unknown length on every tensor, its labels too.
    is_batched = all(spec.shape.rank and spec.shape[0] is None for spec in specs.values())
    if is_batched or _fixed_batch_size(dataset, name):
        dataset = dataset.unbatch()
        specs = _named(dataset.element_spec, name)
    if all(spec.shape.is_fully_defined() for spec in specs.values()):
        size = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs.values())
        for batch in dataset.batch(rows_within(CHUNK_ROWS, PIECE_BYTES, 1, size)).as_numpy_iterator():
            yield _batch_table(batch, name)
        return
    elements = dataset.as_numpy_iterator()
    ragged = [key for key, spec in specs.items() if spec.shape.rank == 1 and spec.shape[0] is None]
    while items := [_named(item, name) for item in itertools.islice(elements, CHUNK_ROWS // 8)]:
        # Lists stay lists, also where those of one stretch happen to be equally long.
        for item, key in itertools.product(items, ragged):
            item[key] = np.asarray(item[key]).tolist()
        yield items_table(items, name)


def _fixed_batch_size(dataset: Any, name: str) -> int | None:
    """Return the size in `batch(drop_remainder=True)`. Shapes do not tell such a batch from one long row."""
    specs = list(_named(dataset.element_spec, name).values())
    if not all(spec.shape.rank and spec.shape[0] for spec in specs):
        return None
    size = last_batch_size(dataset)
    # Batching a lone series of numbers is the usual way to cut it into windows.
    is_window = len(specs) == 1 and specs[0].shape.rank == 1 and specs[0].dtype.is_numeric
    fits = all(spec.shape[0] == size for spec in specs)
    if fits and not is_window:
        return size
    return None


def _gives_batches(rows: Any) -> bool:
    """Return whether this is a Keras `PyDataset`, and was not written to give single rows."""
    if not any(base.__name__ == "PyDataset" for base in type(rows).__mro__):
        return False
    first = rows[0]
    if isinstance(first, tuple):
        first = first[:2]
    arrays = _named(first, "").values()
    if not all(isinstance(array, list) or np.ndim(array) for array in arrays):
        return False
    return len(set(map(len, arrays))) == 1


def _batch_count(batches: Any, name: str) -> int:
    try:
        count = batches.num_batches
    except NotImplementedError:
        count = None
    if count is None:
        raise UserError(f"data.source={name} returned a PyDataset that never ends.\nGive it a __len__.")
    return int(count)


def _batch_tables(batches: Any, name: str) -> Iterator[pa.Table]:
    """Yield one epoch of a `PyDataset`, its batches joined for as long as their shapes agree."""
    batches.on_epoch_begin()
    held: list[pa.Table] = []
    rows = size = 0
    for index in range(_batch_count(batches, name)):
        # Copied, because a loader may fill the same buffer for each batch.
        table = _batch_table(copy.deepcopy(batches[index]), name)
        if held and (rows >= CHUNK_ROWS or size >= PIECE_BYTES or table.schema != held[0].schema):
            yield pa.concat_tables(held).combine_chunks()
            held = []
            rows = size = 0
        held.append(table)
        rows += len(table)
        size += table.nbytes
    if held:
        yield pa.concat_tables(held).combine_chunks()
    batches.on_epoch_end()


def _is_tf_dataset(rows: Any) -> bool:
    return hasattr(rows, "element_spec") and hasattr(rows, "as_numpy_iterator")
