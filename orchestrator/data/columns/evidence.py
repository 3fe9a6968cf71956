"""What a column's cells look like, counted so that the evidence of all pieces adds up."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import row_hashes
from orchestrator.data.columns.date_text import forms_in, is_date, read_dates
from orchestrator.data.columns.lists import LIST_TEXT, read_lists
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.read.formats.data_file import is_image
from orchestrator.data.read.tables.arrays import (
    as_text,
    flags,
    is_list,
    is_number,
    is_tensor,
    looks_like_images,
    matches,
    present_text,
    shown,
    text_bytes,
    trimmed,
)
from orchestrator.data.read.tables.pieces import Chunk

# Distinct values are counted up to here, and compared with at most as many rows.
MOST_DISTINCT = 50_000
MOST_STRAYS = 200
# Scripts that are written without spaces. Two of their characters make about one word.
_UNSPACED_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}"
# No number starts with a 0 that another digit follows, as the parts of a telephone number do.
_BARE_ITEM = r"([+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|nan|NaN)"
_BARE_LIST = rf"{_BARE_ITEM}([\s,]+{_BARE_ITEM})+"
# A rare form is looked for in all cells only if one of the first has it.
_FEW_CELLS = 16
_NUMBER_WITH_UNIT = r"[+-]?\d[\d.,]* ?[\p{L}°℃㎡/]{1,5}"
# Messages quote the first cell of each of these.
_QUOTED = ("other", "unsure comma", "unsure point", "unsure date", "units")

_Marks = Iterator[tuple[str, np.ndarray]]


@dataclass
class Evidence:
    """What is known of a column's cells.

    `counts` has rows by what they hold, and `first` the place and value of the first such row.

    `distinct` are hashes of the values, and `shapes` those of lists and arrays. `hints` come from the source.
    `lengths` are those of the cells that are numbers with only spaces or commas between them.
    `strays` has, for `number` and `date`, the cells that are none: one more than `MOST_STRAYS` at most.
    """

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    distinct: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    hints: dict[str, str] = field(default_factory=dict)
    strays: dict[str, list[str]] = field(default_factory=dict)
    lengths: Counter[int] = field(default_factory=Counter)

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.counts + other.counts,
            other.first | self.first,
            _union(self.distinct, other.distinct),
            self.shapes + other.shapes,
            other.hints | self.hints,
            {
                kind: sorted({*self.strays.get(kind, ()), *other.strays.get(kind, ())})[: MOST_STRAYS + 1]
                for kind in self.strays | other.strays
            },
            self.lengths + other.lengths,
        )

    @property
    def variety(self) -> float:
        """Return the share of distinct values.

        It is 1 when none repeats, however the rows are cut into pieces.
        """
        return len(self.distinct) / min(max(self.counts["present"], 1), MOST_DISTINCT)

    @property
    def counts_rows(self) -> bool:
        """Whether whole numbers go up or down in ones. Rows may have been removed, or tables joined."""
        counts = self.counts
        steps = counts["steps"]
        are_whole = not counts["fractions"] and counts["numbers"] >= 0.9 * counts["rows"]
        if not are_whole or not steps or len(self.distinct) < 10:
            return False
        ones = max(counts["ones up"], counts["ones down"])
        never_turns = steps in (counts["rises"], counts["falls"])
        if never_turns and ones >= steps / 2:
            return True
        # Hours and days go up in ones too, but start again soon.
        return ones >= 0.9 * steps and len(self.distinct) > 400 and self.variety > 0.1

    def share(self, what: str) -> float:
        """Return the share of such cells among those that hold anything."""
        return self.counts[what] / max(self.counts["present"], 1)

    def keep_strays(self, kind: str, cells: pa.Array, rows: np.ndarray) -> None:
        if rows.any():
            self.strays[kind] = pc.unique(trimmed(cells.filter(rows)))[: MOST_STRAYS + 1].to_pylist()


def gather(chunk: Chunk, name: str) -> Evidence:
    """Return the evidence about one column of a chunk."""
    cells = chunk.column(name)
    evidence = Evidence(Counter(rows=len(cells)), hints=_hints(chunk, name))
    if "kind" in evidence.hints or is_tensor(cells) or _holds_images(cells):
        _gather_arrays(cells, evidence)
    elif is_list(cells.type) and not pa.types.is_string(cells.type.value_type):
        cells = cells.drop_null()
        evidence.counts["present"] = len(cells)
        _gather_lists(cells, evidence)
    else:
        for what, rows in _gather_scalars(cells, chunk.origin.delimiter, evidence):
            evidence.counts[what] += int(rows.sum())
            if what in _QUOTED and rows.any():
                row = int(rows.argmax())
                evidence.first[what] = f"{chunk.place(row)}: {name} is {shown(cells[row])}"
    return evidence


def _hints(chunk: Chunk, name: str) -> dict[str, str]:
    metadata = chunk.table.schema.field(name).metadata or {}
    hints = {key.decode(): metadata[key].decode() for key in (b"kind", b"white") if key in metadata}
    declared = chunk.origin.kinds.get(name)
    if declared == "image":
        hints["kind"] = declared
    elif declared or name in chunk.origin.class_names:
        hints["declared"] = declared or "category"
    return hints


def _gather_scalars(cells: pa.Array, delimiter: str | None, evidence: Evidence) -> _Marks:
    """Yield the rows to count, by what they hold. All else that is found goes into `evidence`."""
    typed = is_number(cells.type) or is_date(cells.type)
    if typed:
        plain = pc.if_else(cells.is_null(nan_is_null=True), None, cells)
    else:
        plain = present_text(cells)
    present = flags(plain.is_valid())
    evidence.distinct = row_hashes([text_bytes(as_text(pc.unique(plain.drop_null())))])
    yield "present", present
    if is_date(cells.type):
        yield "dates", present
        return

    numbers = read_numbers(cells if pa.types.is_string(cells.type) else plain)
    values = numbers.values("point")
    numeric = ~np.isnan(values)
    other = present & ~numeric
    yield "numbers", numeric
    yield "fractions", numeric & (values != np.trunc(values))
    yield "other", other
    evidence.keep_strays("number", plain, other)
    steps = np.diff(values[numeric])
    evidence.counts["steps"] = len(steps)
    yield "rises", steps > 0
    yield "falls", steps < 0
    yield "ones up", steps == 1
    yield "ones down", steps == -1

    few = as_text(plain.take(np.flatnonzero(present)[:_FEW_CELLS])).to_pylist()
    for form in forms_in(few):
        are_dates = ~np.isnan(read_dates(plain, form).values(day_first=False))
        yield f"{form} dates", are_dates
        evidence.keep_strays(f"{form} date", plain, present & ~are_dates)
    if typed:
        evidence.hints["dtype"] = str(cells.type)
        return

    yield "spelled", present
    yield "only point", numbers.only_point
    yield "only comma", numbers.only_comma
    yield "padded", matches(plain, r"0\d+")
    # Of two readings, the one that takes the mark for a thousands separator is the larger. Programs that
    # write decimal commas separate by semicolons, and never by commas.
    if delimiter != ",":
        yield "unsure comma", abs(numbers.point) > abs(numbers.comma)
    if delimiter == ";":
        yield "unsure point", abs(numbers.point) < abs(numbers.comma)
    if other.any():
        yield from _gather_text(plain, few, evidence)


def _gather_text(text: pa.Array, few: list[str], evidence: Evidence) -> _Marks:
    """Look for dates, units, lists and words, in a column that is not all numbers."""
    dates = read_dates(text)
    day_first = ~np.isnan(dates.day_first)
    month_first = ~np.isnan(dates.month_first)
    are_dates = day_first | month_first
    yield "dates", are_dates
    evidence.keep_strays("date", text, flags(text.is_valid()) & ~are_dates)
    yield "only day first", day_first & ~month_first
    yield "only month first", month_first & ~day_first
    yield "unsure date", day_first & month_first & (dates.day_first != dates.month_first)
    if matches(text, r"[+-]?\d.*").any():  # the full pattern takes milliseconds to compile
        yield "units", matches(text, _NUMBER_WITH_UNIT)

    _gather_lists(text.filter(matches(text, LIST_TEXT)), evidence)
    if any(re.match(_BARE_LIST, cell[:100]) for cell in few):
        lists, _ = read_lists(text.filter(matches(text, _BARE_LIST)))
        evidence.lengths.update(np.diff(lists.offsets).tolist())
    starts = pc.utf8_slice_codeunits(text.drop_null(), 0, 200)
    spaces = pc.sum(pc.count_substring_regex(starts, f" +|{_UNSPACED_WORD}")).as_py()
    evidence.counts["words"] = len(starts) + spaces


def _union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if len(first) == MOST_DISTINCT:
        return first
    hashes = np.sort(np.concatenate([first, second]))
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))[:MOST_DISTINCT]


def _holds_images(cells: pa.Array) -> bool:
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
        cells = cells.field("bytes")
    binary = pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type)
    return binary and any(map(is_image, cells.drop_null()[:8].to_pylist()))


def _gather_arrays(cells: pa.Array, evidence: Evidence) -> None:
    evidence.counts["present"] = len(cells)
    if looks_like_images(cells) or _holds_images(cells):
        evidence.hints.setdefault("kind", "image")
    if is_tensor(cells):
        evidence.counts["lists"] = len(cells)
        evidence.shapes[tuple(cells.type.shape)] = len(cells)
        evidence.hints["dtype"] = str(cells.type.value_type)
        whole_numbers = not pa.types.is_floating(cells.type.value_type)
        if len(cells.type.shape) > 1 or whole_numbers:
            evidence.hints.setdefault("kind", "array")
        if not whole_numbers:
            evidence.counts["fractions"] = len(cells)
    else:
        evidence.hints["dtype"] = str(cells.type)


def _gather_lists(cells: pa.Array, evidence: Evidence) -> None:
    if not len(cells):
        return
    lists, unreadable = read_lists(cells)
    lengths = Counter(np.diff(lists.offsets).tolist())
    evidence.shapes.update({(length,): rows for length, rows in lengths.items() if length})
    evidence.counts["lists"] = int((~unreadable).sum())
    not_ids = (lists.values != np.trunc(lists.values)) | (lists.values < 0)
    evidence.counts["fractions"] += bool(not_ids.any())
    if is_list(cells.type) and is_list(cells.type.value_type):
        try:
            evidence.shapes = Counter({np.shape(cells[0].as_py()): len(cells)})
            evidence.hints["kind"] = "array"
        except ValueError:
            evidence.counts["lists"] = 0
