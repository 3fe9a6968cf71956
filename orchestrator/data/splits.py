"""Which rows train and which validate. Only the rows' order and the split's seed decide."""

from collections.abc import Iterator

import numpy as np

from orchestrator.data.hashing import mixed

SPLITS = ("train", "validation", "test")
# A row's role: the index of its split, or why it is in none.
TRAIN, VALIDATION, TEST, SET_ASIDE, BEYOND_LIMIT = range(5)


def apply_limit(roles: np.ndarray, classes: np.ndarray | None, limit: int, seed: int) -> None:
    """Keep each split's first rows. With classes, keep a share of each: files are often sorted by label."""
    for split in (TRAIN, VALIDATION, TEST):
        rows = np.flatnonzero(roles == split)
        if len(rows) > limit:
            surplus = np.arange(len(rows)) >= limit
            if classes is not None:
                keys = mixed(np.arange(len(rows)), ~seed)
                surplus = _draw(keys, classes[rows], len(rows) - limit, spare_one=False)
            roles[rows[surplus]] = BEYOND_LIMIT


def hold_out(
    roles: np.ndarray, classes: np.ndarray | None, groups: np.ndarray | None, fraction: float, seed: int
) -> None:
    """Move a fraction of each class from training to validation, in whole groups."""
    training = roles == TRAIN
    count = int(training.sum())
    keys = mixed(np.arange(count, dtype=np.uint64) if groups is None else groups[training], seed)
    strata = np.zeros(count, np.uint8) if classes is None else classes[training]
    if groups is not None and classes is not None:
        strata = _one_class_per_group(keys, strata)
    held = _draw(keys, strata, max(1, round(fraction * count)), spare_one=True)
    roles[training] = np.where(held, np.uint8(VALIDATION), np.uint8(TRAIN))


def _draw(keys: np.ndarray, strata: np.ndarray, wanted: int, spare_one: bool) -> np.ndarray:
    """About `wanted` rows: those with the lowest keys in each stratum. Rows with one key go together."""
    drawn = np.zeros(len(keys), bool)
    seen = taken = 0
    for rows in _members(strata):
        own = keys[rows]
        seen += len(own)
        # What rounding or a large group adds in one stratum is made up for in the next.
        quota = min(round(wanted * seen / len(keys)) - taken, len(own))
        if quota > 0:
            edge = np.partition(own, quota - 1)[quota - 1]
            below, up_to = own < edge, own <= edge
            nearer_below = below.any() and quota - below.sum() < up_to.sum() - quota
            chosen = below if nearer_below or (spare_one and up_to.all()) else up_to
            drawn[rows] = chosen
            taken += int(chosen.sum())
    return drawn


def _members(strata: np.ndarray) -> Iterator[np.ndarray]:
    """Each stratum's rows. For a few strata, masks cost less than a sort."""
    sizes = np.bincount(strata)
    if len(sizes) <= 8:
        return (strata == stratum for stratum in np.flatnonzero(sizes))
    return iter(np.split(np.argsort(strata, kind="stable"), np.cumsum(sizes[sizes > 0])[:-1]))


def _one_class_per_group(keys: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A group counts as being of its first row's class."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    del ordered
    shared = np.empty_like(classes)
    shared[order] = classes[np.minimum.reduceat(order, starts)].repeat(np.diff(starts, append=len(keys)))
    return shared


def shared_rows(hashes: np.ndarray, roles: np.ndarray) -> dict[tuple[int, int], int]:
    """For each pair of splits, how many rows of the later one have their hash in the earlier one."""
    ordered = {}
    for split in (TRAIN, VALIDATION, TEST):
        ordered[split] = hashes[roles == split]
        ordered[split].sort()
    counts = {}
    for earlier, later in ((TRAIN, VALIDATION), (TRAIN, TEST), (VALIDATION, TEST)):
        if len(ordered[earlier]):
            nearest = ordered[earlier].take(np.searchsorted(ordered[earlier], ordered[later]), mode="clip")
            counts[earlier, later] = int((nearest == ordered[later]).sum())
    return {pair: count for pair, count in counts.items() if count}
