"""Dates and times as people write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.read.tables.arrays import flags, matches, present_text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_SPELLINGS = [*_MONTHS, *(f"{month:0{width}}" for width in (1, 2) for month in range(1, 13))]
_TIME = (
    r"(?:[t, ]+(?P<early>오전|오후)? ?(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<late>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_YEAR_FIRST = r"(?P<year>\d{4})[-/.년] ?(?P<month>\d\d?)[-/.월] ?(?P<day>\d\d?)[.일]?"
_DAY_NAME = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<month>[a-z]{3})[a-z]*\.?,?[- ]" + _YEAR
_NAME_DAY = r"(?P<month>[a-z]{3})[a-z]*\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? " + _YEAR
_DOTTED = r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?" + _YEAR
_DAY_FIRST = r"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]" + _YEAR
_MONTH_FIRST = r"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/]" + _YEAR
_DATE_LIKE = r"([a-z]+[.,]? ){0,2}\d+\D+\d.*"
DAY = 86_400

_CENTURY = r"((?:19|20)\d\d)"
_MONTH_NAME = rf"((?:{'|'.join(_MONTHS)})[a-z]*)"
# Forms that are dates only where a whole column has them. Each pattern is rewritten as a full date.
FORMS = {
    "compact": {
        _CENTURY + r"(\d\d)(\d\d)(?:\.0)?": r"\1-\2-\3",
        _CENTURY + r"(\d\d)(\d\d)[t _]?(\d\d):?(\d\d)z?": r"\1-\2-\3 \4:\5",
        _CENTURY + r"(\d\d)(\d\d)[t _]?(\d\d):?(\d\d):?(\d\d)z?": r"\1-\2-\3 \4:\5:\6",
    },
    "month": {
        _CENTURY + r"(?:[-/m]|년 ?|\. )(\d\d?)[월.]?": r"\1-\2-1",
        _CENTURY + r"\.?(\d\d)\.?": r"\1-\2-1",
        r"(\d\d?)[-/]" + _CENTURY: r"\2-\1-1",
        _MONTH_NAME + r"\.?,?[- ]" + _CENTURY: r"1 \1 \2",
        _CENTURY + "[- ]" + _MONTH_NAME: r"1 \2 \1",
    },
    "time": {
        r"((?:오전|오후)? ?\d\d?:\d\d[\d:.]* ?(?:[ap]m)?)": r"1970-1-1 \1",
        r"((?:오전|오후)? ?\d\d?)시 ?(\d\d)분": r"1970-1-1 \1:\2",
        r"((?:오전|오후)? ?\d\d?)시 ?(\d)분": r"1970-1-1 \1:0\2",
    },
}


@dataclass(frozen=True)
class DateReadings:
    """Seconds since 1970, with 01/02/2024 read day first and month first. NaN is where a reading fails."""

    day_first: np.ndarray
    month_first: np.ndarray
    present: np.ndarray

    def values(self, day_first: bool) -> np.ndarray:
        if day_first:
            return np.where(np.isnan(self.day_first), self.month_first, self.day_first)
        return np.where(np.isnan(self.month_first), self.day_first, self.month_first)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def forms_in(texts: Sequence[str]) -> list[str]:
    """Return the `FORMS` that any of a few cells has.

    Arrow would compile the patterns anew for each chunk.
    """
    return [
        form
        for form, patterns in FORMS.items()
        if any(map(re.compile("|".join(patterns), re.IGNORECASE).fullmatch, texts))
    ]


def read_dates(cells: pa.Array, form: str | None = None) -> DateReadings:
    """Read each cell as a date. `form` names one of `FORMS` that the cells may have too."""
    if is_date(cells.type):
        micros = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy(zero_copy_only=False)
        return DateReadings(micros / 1e6, micros / 1e6, flags(cells.is_valid()))
    distinct = present_text(cells).fill_null("").dictionary_encode()
    text = pc.ascii_lower(distinct.dictionary)
    rows = distinct.indices.to_numpy()
    present = flags(pc.not_equal(text, ""))
    for pattern, full_date in FORMS.get(form or "", {}).items():
        text = pc.replace_substring_regex(text, f"^{pattern}$", full_date)
    likely = matches(text, _DATE_LIKE)
    seconds = np.full(len(text), np.nan)
    for pattern in (_YEAR_FIRST, _DAY_NAME, _NAME_DAY, _DOTTED):
        seconds = _completed(seconds, text, likely, pattern)
    day_first = _completed(seconds, text, likely, _DAY_FIRST)
    month_first = _completed(seconds, text, likely, _MONTH_FIRST)
    return DateReadings(day_first[rows], month_first[rows], present[rows])


def _completed(seconds: np.ndarray, text: pa.Array, likely: np.ndarray, pattern: str) -> np.ndarray:
    """Return `seconds` with those gaps filled that this pattern can fill."""
    rows = np.flatnonzero(likely & np.isnan(seconds))
    pattern = f"{_WEEKDAY}{pattern}{_TIME}"
    # Matching is many times quicker than extracting.
    if len(rows):
        rows = rows[matches(text.take(rows), pattern)]
    if not len(rows):
        return seconds
    seconds = seconds.copy()
    seconds[rows] = _seconds(pc.extract_regex(text.take(rows), f"^{pattern}$"))
    return seconds


def _seconds(parts: pa.StructArray) -> np.ndarray:
    def number(name: str) -> np.ndarray:
        return pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()).to_numpy()

    def holds(name: str, value: str) -> np.ndarray:
        return flags(pc.equal(parts.field(name), value))

    year = number("year").astype(np.int64)
    day = number("day")
    hour = number("hour")
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))
    spelling = pc.index_in(parts.field("month"), pa.array(_MONTH_SPELLINGS)).fill_null(-1).to_numpy()
    month = (12 * (year - 1970) + spelling % 12).astype("datetime64[M]")
    first_day, next_first_day = ((month + step).astype("datetime64[D]").astype(np.int64) for step in (0, 1))
    afternoon = holds("late", "pm") | holds("early", "오후")
    morning = holds("late", "am") | holds("early", "오전")
    hour = np.where(morning | afternoon, hour % 12 + 12 * afternoon, hour)
    zone = np.where(holds("sign", "-"), -60, 60) * (60 * number("zone_hour") + number("zone_minute"))
    seconds = (first_day + day - 1) * DAY + 3600 * hour + 60 * number("minute") + number("second") - zone
    real_day = (spelling >= 0) & (day >= 1) & (day <= next_first_day - first_day)
    real_time = (hour <= 24) & (number("minute") < 60)
    return np.where(real_day & real_time, seconds, np.nan)
