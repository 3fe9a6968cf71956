"""What a column's cells look like, counted so that the evidence of all pieces adds up."""

import re
from collections import Counter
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


@dataclass
class Evidence:
    """`counts` has rows by what they hold, and `first` the place and value of the first such row.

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
        """1 when no value repeats, however the rows are cut into pieces."""
        return len(self.distinct) / min(max(self.counts["present"], 1), MOST_DISTINCT)

    @property
    def counts_rows(self) -> bool:
        """Whether whole numbers go up or down in ones. Rows may have been removed, or tables joined."""
        counts, steps = self.counts, self.counts["steps"]
        if (
            counts["fractions"]
            or counts["numbers"] < 0.9 * counts["rows"]
            or len(self.distinct) < 10
            or not steps
        ):
            return False
        ones = max(counts["ones up"], counts["ones down"])
        never_turns = steps in (counts["rises"], counts["falls"])
        # Hours and days go up in ones too, but start again soon.
        return (never_turns and ones >= steps / 2) or (
            ones >= 0.9 * steps and len(self.distinct) > 400 and self.variety > 0.1
        )

    def share(self, what: str) -> float:
        """Among the cells that hold anything."""
        return self.counts[what] / max(self.counts["present"], 1)


def gather(chunk: Chunk, name: str) -> Evidence:
    cells = chunk.column(name)
    metadata = chunk.table.schema.field(name).metadata or {}
    evidence = Evidence(
        hints={key.decode(): metadata[key].decode() for key in (b"kind", b"white") if key in metadata}
    )
    evidence.counts["rows"] = len(cells)
    if declared := chunk.origin.kinds.get(name) or ("category" if name in chunk.origin.class_names else None):
        evidence.hints["kind" if declared == "image" else "declared"] = declared

    def count(what: str, rows: np.ndarray, remember: bool = False) -> None:
        evidence.counts[what] += int(rows.sum())
        if remember and rows.any():
            row = int(rows.argmax())
            evidence.first[what] = f"{chunk.place(row)}: {name} is {shown(cells[row])}"

    def keep_strays(kind: str, rows: np.ndarray) -> None:
        if rows.any():
            evidence.strays[kind] = pc.unique(trimmed(plain.filter(rows)))[: MOST_STRAYS + 1].to_pylist()

    if "kind" in evidence.hints or is_tensor(cells) or _holds_images(cells):
        _gather_arrays(cells, evidence)
        return evidence
    if is_list(cells.type) and not pa.types.is_string(cells.type.value_type):
        count("present", flags(cells.is_valid()))
        _gather_lists(cells.drop_null(), evidence)
        return evidence
    typed = is_number(cells.type) or is_date(cells.type)
    plain = pc.if_else(cells.is_null(nan_is_null=True), None, cells) if typed else present_text(cells)
    present = flags(plain.is_valid())
    distinct = pc.unique(plain.drop_null())
    evidence.distinct = row_hashes([text_bytes(as_text(distinct))])
    count("present", present)
    if is_date(cells.type):
        count("dates", present)
        return evidence

    numbers = read_numbers(cells if pa.types.is_string(cells.type) else plain)
    values = numbers.values("point")
    numeric = ~np.isnan(values)
    count("numbers", numeric)
    count("fractions", numeric & (values != np.trunc(values)))
    count("other", present & ~numeric, remember=True)
    keep_strays("number", present & ~numeric)
    if numeric.any():
        steps = np.diff(values[numeric])
        evidence.counts.update(steps=len(steps), rises=int((steps > 0).sum()), falls=int((steps < 0).sum()))
        evidence.counts.update({"ones up": int((steps == 1).sum()), "ones down": int((steps == -1).sum())})
    few = as_text(plain.take(np.flatnonzero(present)[:_FEW_CELLS])).to_pylist()
    for form in forms_in(few):
        is_date_so = ~np.isnan(read_dates(plain, form).values(day_first=False))
        count(f"{form} dates", is_date_so)
        keep_strays(f"{form} date", present & ~is_date_so)
    if typed:
        evidence.hints["dtype"] = str(cells.type)
        return evidence
    count("spelled", present)
    count("only point", numbers.only_point)
    count("only comma", numbers.only_comma)
    count("padded", matches(plain, r"0\d+"))
    # Of two readings, the one that takes the mark for a thousands separator is the larger. Programs that
    # write decimal commas separate by semicolons, and never by commas.
    if chunk.origin.delimiter != ",":
        count("unsure comma", abs(numbers.point) > abs(numbers.comma), remember=True)
    if chunk.origin.delimiter == ";":
        count("unsure point", abs(numbers.point) < abs(numbers.comma), remember=True)
    if (present & ~numeric).any():
        dates = read_dates(plain)
        day_first, month_first = ~np.isnan(dates.day_first), ~np.isnan(dates.month_first)
        count("dates", day_first | month_first)
        keep_strays("date", present & ~(day_first | month_first))
        count("only day first", day_first & ~month_first)
        count("only month first", month_first & ~day_first)
        count("unsure date", day_first & month_first & (dates.day_first != dates.month_first), remember=True)
        if matches(plain, r"[+-]?\d.*").any():  # the full pattern takes milliseconds to compile
            count("units", matches(plain, _NUMBER_WITH_UNIT), remember=True)
        _gather_lists(plain.filter(matches(plain, LIST_TEXT)), evidence)
        if any(re.match(_BARE_LIST, cell[:100]) for cell in few):
            lists, _ = read_lists(plain.filter(matches(plain, _BARE_LIST)))
            evidence.lengths.update(np.diff(lists.offsets).tolist())
        text = pc.utf8_slice_codeunits(plain.drop_null(), 0, 200)
        spaces = pc.sum(pc.count_substring_regex(text, f" +|{_UNSPACED_WORD}")).as_py()
        evidence.counts["words"] = len(text) + spaces
    return evidence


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
        evidence.counts["fractions"] = 0 if whole_numbers else len(cells)
    else:
        evidence.hints["dtype"] = str(cells.type)


def _gather_lists(cells: pa.Array, evidence: Evidence) -> None:
    if not len(cells):
        return
    lists, unreadable = read_lists(cells)
    lengths, counts = np.unique(np.diff(lists.offsets), return_counts=True)
    evidence.shapes.update(
        {(length,): count for length, count in zip(lengths.tolist(), counts.tolist(), strict=True) if length}
    )
    evidence.counts["lists"] = int((~unreadable).sum())
    not_ids = (lists.values != np.trunc(lists.values)) | (lists.values < 0)
    evidence.counts["fractions"] += bool(not_ids.any())
    if is_list(cells.type) and is_list(cells.type.value_type):
        try:
            evidence.shapes = Counter({np.shape(cells[0].as_py()): len(cells)})
            evidence.hints["kind"] = "array"
        except ValueError:
            evidence.counts["lists"] = 0
