"""Deals the training rows into folds, and notes where the rows that one fold holds out came from."""

import heapq
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data.build.job import Job, with_rows
from orchestrator.data.cache.arrays import mixed
from orchestrator.data.dataset import SET_ASIDE_FILE
from orchestrator.data.read.tables.pieces import CountedPiece
from orchestrator.errors import UserError
from orchestrator.terminal import count

_HELD_OUT_FILE = "held-out.parquet"


def rows_of_fold(
    job: Job,
    training: np.ndarray,
    targets: list[str],
    names: list[str],
    classes: np.ndarray | None,
    groups: np.ndarray | None,
) -> np.ndarray:
    """Marks those of the `training` rows that `data.fold` validates on.

    `targets` are the target's columns, and `classes` index `names`.

    Raises:
        UserError: If there are fewer rows of a class, or fewer groups, than folds.
    """
    settings, rows = job.settings, np.flatnonzero(training)
    folds = settings.folds or 0
    strata = np.zeros(len(rows), np.uint8) if classes is None else classes[rows]
    sizes = np.bincount(strata)
    for rare in np.flatnonzero((sizes > 0) & (sizes < folds))[:1]:
        which = "The data" if classes is None else f"the class {names[rare]!r} of {targets[0]}"
        where = "" if classes is None else f"{_place(job, rows[(strata == rare).argmax()])}: "
        raise UserError(
            f"{where}{which} has {count(sizes[rare], 'row')} to train on, fewer than data.folds={folds}.\n"
            "Lower data.folds, or add rows."
            + " data.transform can merge rare classes."
            * (classes is not None)
        )
    if groups is None:
        dealt = deal_rows(mixed(np.arange(len(rows), dtype=np.uint64), settings.split_seed), strata, folds)
    else:
        dealt = deal_groups(mixed(groups[rows], settings.split_seed), strata, folds)
        if (filled := len(np.unique(dealt))) < folds:
            raise UserError(
                f"data.group={settings.group} has {count(filled, 'value')}, fewer than data.folds={folds}.\n"
                "Lower data.folds, or choose another data.group."
            )
    job.drew_validation = True
    held = np.zeros(len(training), bool)
    held[rows] = dealt == (settings.fold or 0)
    _write_held_out(job, targets, held)
    return held


def deal_rows(keys: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Each row's fold. The folds' sizes differ by one row at most, within each stratum and in all."""
    dealt = np.empty(len(keys), np.int32)
    dealt[np.lexsort((keys, strata))] = np.arange(len(keys)) % folds
    return dealt


def deal_groups(keys: np.ndarray, strata: np.ndarray, folds: int) -> np.ndarray:
    """Each row's fold, where rows with one key go together and count as the rarest stratum among them.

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
        loads, chosen = sorted((0, total, fold) for _, total, fold in loads), []
        for size in sizes[members].tolist():
            own, total, fold = loads[0]
            heapq.heapreplace(loads, (own + size, total + size, fold))
            chosen.append(fold)
        dealt[members] = chosen
    return dealt[group_of]


def held_out_rows(folder: Path) -> pa.Table:
    """For each validation row of a fold's store: its number among the rows read, place, fold and target."""
    table = pq.read_table(folder / _HELD_OUT_FILE)
    if not (folder / SET_ASIDE_FILE).exists():
        return table
    with (folder / SET_ASIDE_FILE).open(encoding="utf-8") as file:  # some rows fail only when encoded
        aside = pa.array([json.loads(line)["place"] for line in file], pa.string())
    return table.filter(pc.invert(pc.is_in(table["place"], aside)))


def _write_held_out(job: Job, targets: list[str], held: np.ndarray) -> None:
    calls = [(piece, targets, rows) for piece, rows in pieces_with_rows(job, held)]
    parts = job.run("Noting the fold's rows", _places, calls)
    table = pa.concat_tables(list(parts))
    table = table.add_column(0, "row", pa.array(np.flatnonzero(held)))
    table = table.add_column(2, "fold", pa.array(np.full(len(table), job.settings.fold or 0)))
    pq.write_table(table, job.folder / _HELD_OUT_FILE)


def _places(piece: CountedPiece, targets: list[str], wanted: np.ndarray) -> pa.Table:
    """The targets are kept as text, as files may give one column different types."""
    tables = []
    for chunk, rows in with_rows(piece.chunks(targets or piece.columns[:1]), wanted):
        places = chunk.positions.filter(rows)
        if pa.types.is_integer(places.type):
            places = pc.binary_join_element_wise(chunk.origin.place(0)[:-1], places.cast(pa.string()), "")
        columns = {"place": places.cast(pa.string())}
        for name in targets:
            title = f"target_{name}" if targets[1:] else "target"
            columns[title] = _as_text(chunk.column(name).filter(rows))
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def _as_text(cells: pa.Array) -> pa.Array:
    """Plain cells, and lists of them as JSON. An image or an array of more axes gives an empty cell."""
    is_list = hasattr(cells.type, "value_field")
    plain = cells.type.value_type if is_list else cells.type
    if pa.types.is_nested(plain) or pa.types.is_binary(plain) or pa.types.is_large_binary(plain):
        return pa.nulls(len(cells), pa.string())
    if not is_list:
        return cells.cast(pa.string())
    lists = (json.dumps(cell or [], ensure_ascii=False, default=str) for cell in cells.to_pylist())
    return pa.array(lists, pa.string())


def _place(job: Job, row: int) -> str:
    ((piece, wanted),) = pieces_with_rows(job, np.arange(len(job.roles)) == row)
    return str(_places(piece, [], wanted)["place"][0])


def pieces_with_rows(job: Job, marks: np.ndarray) -> list[tuple[CountedPiece, np.ndarray]]:
    """The pieces that hold a marked row, each with its stretch of the marks."""
    stretches = np.split(marks, np.cumsum([piece.rows for piece in job.pieces])[:-1])
    return [(piece, rows) for piece, rows in zip(job.pieces, stretches, strict=True) if rows.any()]
