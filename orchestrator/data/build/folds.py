"""Deals the training rows into folds, and notes where the rows that one fold holds out came from."""

import heapq
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data.build.job import TRAIN, BuildJob, marked_chunks
from orchestrator.data.cache.arrays import mixed
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.target import Target
from orchestrator.data.dataset import SET_ASIDE_FILE
from orchestrator.data.read.tables.pieces import CountedPiece
from orchestrator.errors import UserError
from orchestrator.terminal import count

_HELD_OUT_FILE = "held-out.parquet"


def rows_of_fold(
    job: BuildJob, target: Target | None, classes: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray:
    """Mark those of the training rows that `data.fold` validates on. `classes` index those of the target.

    Raises:
        UserError: If there are fewer rows of a class, or fewer groups, than folds.
    """
    settings = job.settings
    folds = settings.folds or 0
    rows = np.flatnonzero(job.roles == TRAIN)
    if classes is None:
        strata = np.zeros(len(rows), np.uint8)
    else:
        strata = classes[rows]
    _require_rows_for_each_fold(job, rows, strata, target)

    if groups is None:
        dealt = deal_rows(mixed(np.arange(len(rows), dtype=np.uint64), settings.split_seed), strata, folds)
    else:
        dealt = deal_groups(mixed(groups[rows], settings.split_seed), strata, folds)
        filled = len(np.unique(dealt))
        if filled < folds:
            raise UserError(
                f"data.group={settings.group} has {count(filled, 'value')}, fewer than data.folds={folds}.\n"
                "Lower data.folds, or choose another data.group."
            )
    job.drew_validation = True
    held = np.zeros(len(job.roles), bool)
    held[rows] = dealt == (settings.fold or 0)
    _write_held_out(job, target.sources if target else [], held)
    return held


def deal_rows(keys: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Return each row's fold. The folds' sizes differ by one row at most, within each stratum and in all."""
    dealt = np.empty(len(keys), np.int32)
    dealt[np.lexsort((keys, strata))] = np.arange(len(keys)) % folds
    return dealt


def deal_groups(keys: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Return each row's fold, where rows with one key go together and count as the rarest stratum among them.

    The largest groups go first, each to the fold that has the fewest rows of its stratum.
    """
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    ranks = np.full(len(sizes), len(rarity))
    np.minimum.at(ranks, group_of, rarity[strata])
    order = np.lexsort((-sizes, ranks))
    dealt = np.empty(len(sizes), np.int32)
    loads = [(0, 0, fold) for fold in range(folds)]  # rows of this stratum, rows in all, fold
    for members in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1):
        loads = sorted((0, total, fold) for _, total, fold in loads)
        chosen = []
        for size in sizes[members].tolist():
            own, total, fold = loads[0]
            heapq.heapreplace(loads, (own + size, total + size, fold))
            chosen.append(fold)
        dealt[members] = chosen
    return dealt[group_of]


def held_out_rows(folder: Path) -> pa.Table:
    """Return a fold's validation rows: their number among the rows read, place, fold and target."""
    table = pq.read_table(folder / _HELD_OUT_FILE)
    if not (folder / SET_ASIDE_FILE).exists():
        return table
    with (folder / SET_ASIDE_FILE).open(encoding="utf-8") as file:  # some rows fail only when encoded
        aside = pa.array([json.loads(line)["place"] for line in file], pa.string())
    return table.filter(pc.invert(pc.is_in(table["place"], aside)))


def _write_held_out(job: BuildJob, targets: list[str], held: np.ndarray) -> None:
    table = pa.concat_tables(job.run_on_rows("Noting the fold's rows", _places, held, targets))
    table = table.add_column(0, "row", pa.array(np.flatnonzero(held)))
    table = table.add_column(2, "fold", pa.repeat(job.settings.fold or 0, len(table)))
    pq.write_table(table, job.folder / _HELD_OUT_FILE)


def _places(piece: CountedPiece, wanted: np.ndarray, targets: list[str]) -> pa.Table:
    """Return the rows' places, and their targets as text, since files may give one column different types."""
    tables = []
    for chunk in marked_chunks(piece, wanted, targets or piece.columns[:1]):
        places = chunk.positions
        if pa.types.is_integer(places.type):
            places = pc.binary_join_element_wise(chunk.origin.place(0)[:-1], places.cast(pa.string()), "")
        columns = {"place": places.cast(pa.string())}
        for name in targets:
            title = f"target_{name}" if targets[1:] else "target"
            columns[title] = _as_text(chunk.column(name))
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def _as_text(cells: pa.Array) -> pa.Array:
    """Write plain cells as text, and lists of them as JSON.

    An image or an array of more axes gives an empty cell.
    """
    is_list = hasattr(cells.type, "value_field")
    plain = cells.type.value_type if is_list else cells.type
    if pa.types.is_nested(plain) or pa.types.is_binary(plain) or pa.types.is_large_binary(plain):
        return pa.nulls(len(cells), pa.string())
    if not is_list:
        return cells.cast(pa.string())
    lists = (json.dumps(cell or [], ensure_ascii=False, default=str) for cell in cells.to_pylist())
    return pa.array(lists, pa.string())


def _require_rows_for_each_fold(
    job: BuildJob, rows: np.ndarray, strata: np.ndarray, target: Target | None
) -> None:
    """Refuse a stratum with too few rows. For a `ClassTarget`, the strata are its classes."""
    folds = job.settings.folds or 0
    sizes = np.bincount(strata)
    too_small = (sizes > 0) & (sizes < folds)
    if not too_small.any():
        return
    rare = int(too_small.argmax())
    fault = (
        f"has {count(sizes[rare], 'row')} to train on, fewer than data.folds={folds}.\n"
        "Lower data.folds, or add rows."
    )
    if not isinstance(target, ClassTarget):
        raise UserError(f"The data {fault}")
    first_row = rows[(strata == rare).argmax()]
    [(piece, wanted)] = job.marked_pieces(np.arange(len(job.roles)) == first_row)
    place = _places(piece, wanted, [])["place"][0]
    raise UserError(
        f"{place}: the class {target.classes[rare]!r} of {target.name} {fault} "
        "data.transform can merge rare classes."
    )
