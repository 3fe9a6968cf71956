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
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        if logarithmic and low > 0 and high > 10 * low:
            margin = (high / low) ** 0.04
            return cls(title, low / margin, high * margin, _power_ticks(low / margin, high * margin), True)
        margin = 0.04 * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * abs(high) or 1
        return cls(title, low - margin, high + margin, _even_ticks(low - margin, high + margin))

    @classmethod
    def of_names(cls, title: str, names: Sequence[str], room: int) -> Self:
        """Names at 0, 1, 2 and so on, cut to share `room` letters."""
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
    return _FORBIDDEN.sub("\ufffd", value) if isinstance(value, str) and _FORBIDDEN.search(value) else value


def shorten(text: str, cells: int) -> str:
    return text if cell_len(text) <= cells else set_cell_size(text, cells - 1).rstrip() + "…"


def _even_ticks(low: float, high: float) -> list[tuple[float, str]]:
    power = 10 ** math.floor(math.log10((high - low) / 6))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 7)
    values = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    unit, suffix = next(pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (0, "")) if gap >= pair[0])
    return [(value, f"{value / (unit or 1):.10g}{suffix if value else ''}") for value in values]


def _power_ticks(low: float, high: float) -> list[tuple[float, str]]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    factors = (1, 3) if last - first <= 4 else (1,)
    powers = range(first, last + 1, math.ceil((last - first) / 7))
    values = [factor * 10.0**power for power in powers for factor in factors]
    return [(value, f"{value:.3g}") for value in values if low <= value <= high]
