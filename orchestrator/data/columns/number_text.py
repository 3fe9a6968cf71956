"""Numbers as people write them: decimal commas, thousands separators, currency and percent signs."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.read.tables.arrays import as_text, flags, is_number, matches, present_text, text_bytes

# Squares of larger numbers overflow, and no measurement is that large.
_LARGEST = 1e150
_SPELLING = r"[+-]?((\d+|[1-9]\d{{0,2}}({group}\d\d)*({group}\d\d\d)+)({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
_WITH_POINT = _SPELLING.format(group=",", mark=r"\.")
_WITH_COMMA = _SPELLING.format(group=r"\.", mark=",")
_WITHOUT_WORDS = r"[^\pL]*([eE][+-]?\d+|원)?"
_MAY_BE_NUMBER = r"[^a-df-zA-DF-Z가-웏웑-힣]*"
_is_with_comma = re.compile(_WITH_COMMA, re.ASCII).fullmatch
_GAP = "[ '’\u00a0\u202f\u2009]"


@dataclass(frozen=True)
class NumberReadings:
    """Each cell read with a decimal point and with a decimal comma. NaN is where a reading fails."""

    point: np.ndarray
    comma: np.ndarray
    present: np.ndarray

    @property
    def only_point(self) -> np.ndarray:
        return np.isnan(self.comma) & ~np.isnan(self.point)

    @property
    def only_comma(self) -> np.ndarray:
        return np.isnan(self.point) & ~np.isnan(self.comma)

    @property
    def unreadable(self) -> np.ndarray:
        return self.present & np.isnan(self.point) & np.isnan(self.comma)

    def values(self, decimal: str) -> np.ndarray:
        """Choose a reading.

        `decimal` decides a value such as 1,234, unless the cells around it show the other convention.
        """
        if self.point is self.comma:
            return self.point
        by_comma = bool(self.only_comma.any())
        if by_comma == self.only_point.any():
            by_comma = decimal == "comma"
        if by_comma:
            return np.where(np.isnan(self.comma), self.point, self.comma)
        return np.where(np.isnan(self.point), self.comma, self.point)


def read_numbers(cells: pa.Array) -> NumberReadings:
    if is_number(cells.type) or pa.types.is_boolean(cells.type):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        finite = _finite(values)
        return NumberReadings(finite, finite, ~np.isnan(values))
    # Most columns hold nothing but plain numbers, which need no tidying.
    text = cells if pa.types.is_string(cells.type) else as_text(cells)
    plain = _cast(text)
    if plain is None or np.isnan(plain).sum() > text.null_count:
        text = present_text(cells)
        plain = _cast(text)
    present = flags(text.is_valid())
    if plain is not None:
        if not (text_bytes(as_text(text)).values == ord(".")).any():
            return NumberReadings(plain, plain, present)
        pointed = flags(pc.match_substring(text, "."))
        if not all(map(_is_with_comma, text.take(np.flatnonzero(pointed)[:64]).to_pylist())):
            return NumberReadings(plain, np.where(pointed, np.nan, plain), present)
    # Arrow compiles a pattern at each call, which on a table of many columns costs more than the matching.
    if not matches(text, _MAY_BE_NUMBER).any():
        return NumberReadings(np.full(len(text), np.nan), np.full(len(text), np.nan), present)
    text = _bare(pc.if_else(matches(text, _WITHOUT_WORDS), text, None))
    point = pc.replace_substring(pc.if_else(matches(text, _WITH_POINT), text, None), ",", "")
    comma = pc.replace_substring(pc.if_else(matches(text, _WITH_COMMA), text, None), ".", "")
    return NumberReadings(_floats(point), _floats(pc.replace_substring(comma, ",", ".")), present)


def _cast(text: pa.Array) -> np.ndarray | None:
    try:
        # A cast that fails is slow to do so: try a few cells first.
        _floats(text[:16])
        return _floats(text)
    except pa.ArrowInvalid:
        return None


def _bare(text: pa.Array) -> pa.Array:
    if not pc.any(pc.match_substring_regex(text, r"[^0-9.,eE+-]")).as_py():
        return text
    if pc.any(pc.match_substring_regex(text, "[０-９]")).as_py():
        text = pc.utf8_normalize(text, "NFKC")
    text = pc.replace_substring_regex(text, r"^[−–]", "-")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    text = pc.replace_substring_regex(text, rf"^([+-]?)\p{{Sc}}{_GAP}?|{_GAP}?[\p{{Sc}}%원]$", r"\1")
    spaced = matches(text, rf"[+-]?\d{{1,3}}({_GAP}\d\d\d)+([.,]\d+)?")
    if spaced.any():
        return pc.if_else(spaced, pc.replace_substring_regex(text, _GAP, ""), text)
    return text


def _floats(text: pa.Array) -> np.ndarray:
    return _finite(text.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < _LARGEST, values, np.nan)
