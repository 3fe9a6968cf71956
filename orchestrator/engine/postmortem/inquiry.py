"""Tell the cause of a divergence from experiments on its first bad step. Without evidence, none is named."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.data.fields import Batch
from orchestrator.engine.postmortem.culprits import (
    MOST_ROWS,
    Cell,
    Fails,
    RowSearch,
    cells_not_finite,
    is_extreme,
    row_count,
)
from orchestrator.engine.postmortem.dataflow import Site
from orchestrator.engine.postmortem.growth import FACTOR, Growth, Rise
from orchestrator.engine.postmortem.replay import Replay
from orchestrator.engine.postmortem.replay_source import NamedRow
from orchestrator.store.checkpoints.file import Checkpoint

NO_ROOM = "a replay needs several copies of the model, and this machine has no memory for them"
_MOST_STARTS = 3
_PLAIN_DRAWS = 3
_ROWS_LOOKED_INTO = 5


@dataclass(frozen=True)
class Fault:
    """What the run saw: `what` was finite before step `first`, and is not after step `last`."""

    what: str  # "loss" or "weights"
    first: int
    last: int


@dataclass
class Clues:
    """Filled in as the inquiry goes, so that one which is cut short still tells something.

    Steps are counted from 1, as in messages.
    """

    fault: Fault
    cause: str = "unknown"
    start: int | None = None  # of the checkpoint that is replayed from
    skipped: int = 0  # steps after it whose batches were gone
    step: int | None = None
    loss: float | None = None
    site: Site | None = None
    half_type: str | None = None
    growth: Rise | None = None
    spike: tuple[int, float, float] | None = None  # a step, its norm, and the usual one
    spares_other_batches: bool | None = None
    culprits: dict[int, Sequence[Cell]] = field(default_factory=dict)  # by their place in the batch
    culprits_step: int = 0  # of that batch, counted from 0
    has_all_culprits: bool = True
    rows: list[NamedRow] = field(default_factory=list)
    obstacle: str | None = None  # why the inquiry did not finish


class Inquiry:
    def __init__(self, replay: Replay, clues: Clues) -> None:
        self._replay = replay
        self._source = replay.source
        self._clues = clues

    def run(self) -> None:
        clues = self._clues
        fault = clues.fault
        if not self._source.has_room:
            clues.obstacle = NO_ROOM
            return
        starts = self._starts()
        if not starts:
            clues.obstacle = "no finite checkpoint from before the fault is left"
            return
        growth = Growth(self._replay, starts)
        state = self._replay.last_good(starts[0], fault.last, growth.note)
        del starts
        is_repeated = state.step < fault.last
        if is_repeated and not self._replay.had_finite_loss:
            is_repeated = fault.what == "loss" and state.step + 1 >= fault.first
        if is_repeated:
            clues.step = state.step + 1
            self._judge(state, growth)
        elif state.step == fault.last and self._has_grown(state, growth, None):
            clues.step = fault.last  # only the sum of the losses has overflowed
            self._blame_growth(state, growth)
        else:
            clues.cause = "not_repeated"

    def _starts(self) -> list[Checkpoint]:
        most = _MOST_STARTS
        if self._source.state.is_large:
            most = 1
        found = list(itertools.islice(self._source.starts(self._clues.fault.last), most))
        if not found:
            return []
        newest = found[0]
        first = self._source.first_step
        self._clues.start = newest.step
        self._clues.skipped = max(0, first - newest.step)
        return [each for each in found if each.step >= first] or [dataclasses.replace(newest, step=first)]

    def _judge(self, state: Checkpoint, growth: Growth) -> None:
        clues = self._clues
        batch = self._source.batch(state.step)
        assert batch
        seen = self._replay.observe(state, batch)
        site = clues.site = seen.site()
        clues.loss = seen.loss
        if site is None:
            if self._has_grown(state, growth, None):
                self._blame_growth(state, growth)
            return

        search = self._search(state, batch, lambda rows: not self._is_finite(state, rows))
        if self._source.has_rows:
            clues.spares_other_batches = search is not None
        culprits, is_all = _culprits(search)
        if site.is_in_batch and not culprits and self._source.has_rows:
            culprits = [row for row in range(row_count(batch)) if cells_not_finite(batch, row)][:MOST_ROWS]
        is_inherent = site.is_in_batch or self._fail_any_weights(state, search, culprits)
        are_few = is_all and _are_few(culprits, batch)
        may_be_growth = not (is_inherent or site.is_undefined)
        if may_be_growth and self._has_grown(state, growth, search if are_few else None):
            self._blame_growth(state, growth)
            return
        if is_inherent or are_few:
            self._note_culprits(state, batch, search, culprits)
            clues.has_all_culprits = is_all

        if seen.half_type and not site.is_in_batch and self._is_finite_in_float32(state, batch):
            clues.cause = "half_precision"
            clues.half_type = seen.half_type
        elif site.is_in_gradient:
            clues.cause = "gradient"
        elif is_inherent or self._has_outlier(batch):
            clues.cause = "rows"
        elif site.is_undefined or growth.knows_what_is_usual(state.step):
            clues.growth = growth.so_far()
            clues.cause = _cause_at(site)

    def _note_culprits(
        self, state: Checkpoint, batch: Batch, search: RowSearch | None, rows: list[int]
    ) -> None:
        culprits: dict[int, Sequence[Cell]] = {}
        for place, row in enumerate(rows):
            if search and place < _ROWS_LOOKED_INTO:
                culprits[row] = search.offending_cells(row)
            else:
                culprits[row] = cells_not_finite(batch, row)
        self._clues.culprits = culprits
        self._clues.culprits_step = state.step

    def _has_outlier(self, batch: Batch) -> bool:
        culprits = self._clues.culprits.items()
        return any(is_extreme(batch, row, cell) for row, cells in culprits for cell in cells)

    def _search(self, state: Checkpoint, batch: Batch, fails: Fails) -> RowSearch | None:
        if not self._source.has_rows:
            return None
        return RowSearch.of(batch, self._replay.neighbours(state.step), fails)

    def _is_finite(self, state: Checkpoint, batch: Batch) -> bool:
        return self._replay.observe(state, batch).is_finite

    def _is_finite_in_float32(self, state: Checkpoint, batch: Batch) -> bool:
        try:
            return self._replay.observe(state, batch, in_float32=True).is_finite
        except (TypeError, ValueError):  # the user's code names the half type itself
            return False

    def _fail_any_weights(self, state: Checkpoint, search: RowSearch | None, rows: list[int]) -> bool:
        """Return whether the rows fail by what they hold, rather than by what the model has come to."""
        if not (search and rows):
            return False
        for seed in range(_PLAIN_DRAWS):
            plain = self._replay.with_plain_weights(state, seed)
            alone = (search.with_only([row]) for row in rows[:_ROWS_LOOKED_INTO])
            if not self._is_finite(plain, search.filler) or any(self._is_finite(plain, one) for one in alone):
                return False
        return True

    def _has_grown(self, state: Checkpoint, growth: Growth, search: RowSearch | None) -> bool:
        """Note any growth. Where `search` has set a few rows apart, the norm for the others decides."""
        if search:
            self._clues.growth = growth.of_norm(state.step, self._replay.norm(state, search.filler))
        else:
            self._clues.growth = growth.leading_to(state)
        return self._clues.growth is not None

    def _blame_growth(self, state: Checkpoint, growth: Growth) -> None:
        """Blame the learning rate, unless an outlier's huge but finite gradient threw the weights off."""
        onset = growth.onset(state.step)
        batch = self._source.batch(onset.step)
        norm = self._replay.norm(onset)
        if batch and norm and norm > growth.limit and growth.usual is not None:
            limit = min(norm / FACTOR, growth.limit)

            def is_wild(rows: Batch) -> bool:
                found = self._replay.norm(onset, rows)
                return found is None or found > limit

            search = self._search(onset, batch, is_wild)
            culprits, is_all = _culprits(search)
            if is_all and _are_few(culprits, batch):
                self._note_culprits(onset, batch, search, culprits)
                self._clues.cause = "rows"
                self._clues.spike = (onset.step + 1, norm, growth.usual)
                return
        self._clues.cause = "learning_rate"


def _culprits(search: RowSearch | None) -> tuple[list[int], bool]:
    if search is None:
        return [], False
    return search.culprits()


def _are_few(culprits: Sequence[int], batch: Batch) -> bool:
    return 0 < len(culprits) <= max(1, row_count(batch) // 4)


def _cause_at(site: Site) -> str:
    if site.is_before_model:
        return "unknown"
    if site.layer:
        return "layer"
    return "loss"
