"""Axes and their place in a chart. The files in `templates/` turn them into SVG and HTML.

Labels are real text, which the viewer's browser sets in its own fonts. So any script renders, Korean
too, whatever fonts the training machine has. Matplotlib would add over a second to every run.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jinja2
from rich.cells import cell_len, set_cell_size

# XML forbids these even when escaped, and one of them makes a browser refuse the whole picture.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    @classmethod
    def around(cls, title: str, values: Iterable[float], logarithmic: bool = False) -> Self:
        """Return an axis that covers the values. It is logarithmic only if they span a factor of ten."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low = min(finite)
        high = max(finite)
        if logarithmic and low > 0 and high > 10 * low:
            factor = (high / low) ** 0.04
            low /= factor
            high *= factor
            return cls(title, low, high, _logarithmic_ticks(low, high), logarithmic=True)
        margin = 0.04 * (high - low)
        if high - low <= 1e-9 * abs(high):  # the values are all the same
            margin = 0.05 * abs(high) or 1
        low -= margin
        high += margin
        return cls(title, low, high, _linear_ticks(low, high))

    @classmethod
    def of_names(cls, title: str, names: Sequence[str], room: int) -> Self:
        """Return an axis with the names at 0, 1, 2 and so on, shortened to share `room` letters."""
        every = math.ceil(len(names) / 12)
        width = max(room * every // len(names), 3)
        ticks = [(index, shorten(name, width)) for index, name in enumerate(names)][::every]
        return cls(title, -0.5, len(names) - 0.5, ticks)

    def fraction(self, value: float) -> float:
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    """Two axes in a picture of this size. The edges of the plotting area are in pixels from the top left."""

    x: Axis
    y: Axis
    width: int
    height: int
    left: int = 68
    top: int = 10

    @property
    def right(self) -> int:
        return self.width - 16

    @property
    def bottom(self) -> int:
        return self.height - 42

    def x_of(self, value: float) -> float:
        return self.left + self.x.fraction(value) * (self.right - self.left)

    def y_of(self, value: float) -> float:
        return self.bottom - self.y.fraction(value) * (self.bottom - self.top)

    def path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self.x_of(x):.1f},{self.y_of(y):.1f}" for x, y in points)


def render(template: str, **values: Any) -> str:
    """Fill `templates/<template>.jinja`. Every value is escaped, so that users' text stays text."""
    return _templates().get_template(f"{template}.jinja").render(values)


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _printable(value: Any) -> Any:
    if isinstance(value, float):
        return f"{round(value, 2):g}"
    if isinstance(value, str) and _FORBIDDEN.search(value):
        return _FORBIDDEN.sub("\ufffd", value)
    return value


def shorten(text: str, cells: int) -> str:
    if cell_len(text) <= cells:
        return text
    return set_cell_size(text, cells - 1).rstrip() + "…"


def _linear_ticks(low: float, high: float) -> list[tuple[float, str]]:
    power = 10 ** math.floor(math.log10((high - low) / 6))
    gaps = [factor * power for factor in (1, 2, 5, 10, 20)]
    gap = next(gap for gap in gaps if (high - low) / gap <= 7)
    values = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    return [(value, _tick_label(value, gap)) for value in values]


def _tick_label(value: float, gap: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value and gap >= unit:
            return f"{value / unit:.10g}{suffix}"
    return f"{value:.10g}"


def _logarithmic_ticks(low: float, high: float) -> list[tuple[float, str]]:
    first = math.floor(math.log10(low))
    last = math.ceil(math.log10(high))
    factors = [1]
    if last - first <= 4:
        factors.append(3)
    powers = range(first, last + 1, math.ceil((last - first) / 7))
    values = [factor * 10.0**power for power in powers for factor in factors]
    return [(value, f"{value:.3g}") for value in values if low <= value <= high]
