"""Axes and marks in SVG.

Labels are real text, which the viewer's browser sets in its own fonts. So any script renders, Korean
too, whatever fonts the training machine has, and a chart takes milliseconds.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from rich.cells import cell_len, set_cell_size

from orchestrator.reports.markup import Content, Markup, tag

FONT = 'system-ui, "Apple SD Gothic Neo", "Malgun Gothic", "Noto Sans CJK KR", "NanumGothic", sans-serif'
INK, FAINT_INK, GRID, BLUE = "#1f2933", "#616e7c", "#e4e7eb", "#2563b8"
CELL_WIDTH = 6.8  # of one Latin letter, roughly; Hangul takes two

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
    x: Axis
    y: Axis
    width: int = 520
    height: int = 280

    def place(self, point: Point) -> Point:
        left, right, top, bottom = self._edges()
        return (
            left + self.x.fraction(point[0]) * (right - left),
            bottom - self.y.fraction(point[1]) * (bottom - top),
        )

    def line(self, points: Iterable[Point], *children: Content, **attributes: str | float) -> Markup:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in map(self.place, points))
        return tag("polyline", children, points=path, fill="none", **attributes)

    def dot(self, point: Point, *children: Content, **attributes: str | float) -> Markup:
        x, y = self.place(point)
        return tag("circle", children, cx=x, cy=y, **attributes)

    def draw(self, marks: Content) -> Markup:
        left, right, top, bottom = self._edges()
        frame = []
        for value, name in self.x.ticks:
            x = left + self.x.fraction(value) * (right - left)
            frame += [tag("line", x1=x, x2=x, y1=top, y2=bottom, stroke=GRID), label(name, x, bottom + 16)]
        for value, name in self.y.ticks:
            y = bottom - self.y.fraction(value) * (bottom - top)
            frame += [
                tag("line", x1=left, x2=right, y1=y, y2=y, stroke=GRID),
                label(name, left - 6, y + 4, "end"),
            ]
        frame.append(label(self.x.title, (left + right) / 2, self.height - 6, fill=INK))
        frame.append(label(self.y.title, 14, (top + bottom) / 2, fill=INK, turn=-90))
        return picture(self.width, self.height, f"{self.y.title} against {self.x.title}", frame, marks)

    def _edges(self) -> tuple[int, int, int, int]:
        return 68, self.width - 16, 10, self.height - 42


def picture(width: float, height: float, description: str, *content: Content) -> Markup:
    return tag(
        "svg",
        tag("rect", width="100%", height="100%", fill="white"),
        content,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        width=round(width),
        height=round(height),
        font_family=FONT,
        font_size=12,
        role="img",
        aria_label=description,
    )


def label(
    text: str, x: float, y: float, anchor: str = "middle", fill: str = FAINT_INK, turn: int = 0
) -> Markup:
    transform = f"rotate({turn} {x:.0f} {y:.0f})" if turn else None
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=fill, transform=transform)


def tooltip(text: str) -> Markup:
    return tag("title", text)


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
