"""The values of `range(...)` in a sweep, and the functions of Hydra's that must not change them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, RangeSweep

MOST_VALUES = 100_000


def range_length(sweep: RangeSweep) -> int:
    start, stop, step = _as_written(sweep)
    return max(0, math.ceil((stop - start) / step))


def range_values(sweep: RangeSweep) -> Iterator[int | float]:
    """Count in decimals. In binary, `range(0,0.9,0.3)` reaches its end, and `range(-0.3,1,0.1)` misses 0."""
    start, _, step = _as_written(sweep)
    number = _number_type(sweep)
    for index in range(range_length(sweep)):
        yield number(start + index * step)


def checked_range(hydras_range: Callable[..., RangeSweep], *arguments: Any, **named: Any) -> RangeSweep:
    sweep = hydras_range(*arguments, **named)
    if sweep.step == 0 or not all(map(math.isfinite, _numbers(sweep))):
        raise ValueError("a range needs finite ends, and a step other than 0")
    return sweep


def exact_sort(hydras_sort: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Sort a sweep. Hydra turns a range around by swapping its ends, which needs a step that divides it."""
    sweep = _only_argument(arguments, named.get("sweep"))
    if isinstance(sweep, ChoiceSweep):
        return dataclasses.replace(hydras_sort(*arguments, **named), shuffle=False)
    if not isinstance(sweep, RangeSweep):
        return hydras_sort(*arguments, **named)
    sweep = dataclasses.replace(sweep, shuffle=False)
    is_falling = sweep.step < 0
    if is_falling == named.get("reverse", False) or range_length(sweep) == 0:
        return sweep
    start, _, step = _as_written(sweep)
    number = _number_type(sweep)
    last = start + (range_length(sweep) - 1) * step
    stop = start - step
    if number is float:
        stop = start - step / 2  # rounding it cannot add a value
    return dataclasses.replace(sweep, start=number(last), stop=number(stop), step=number(-step))


def exact_cast(hydras_cast: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Cast a sweep's values. Hydra casts a range's ends and step instead, and forgets tags and shuffling."""
    sweep = _only_argument(arguments, named.get("value"))
    if not isinstance(sweep, RangeSweep | ChoiceSweep):
        return hydras_cast(*arguments, **named)
    return dataclasses.replace(_cast_values(hydras_cast, sweep), tags=sweep.tags, shuffle=sweep.shuffle)


def _cast_values(cast: Callable[..., Any], sweep: RangeSweep | ChoiceSweep) -> Any:
    """Return the cast sweep. A range stays one only if its values still form one."""
    if isinstance(sweep, ChoiceSweep):
        return cast(sweep)
    numbers = list(map(cast, _numbers(sweep)))
    if type(numbers[0]) in (int, float) and numbers == _numbers(sweep):
        return RangeSweep(start=numbers[0], stop=numbers[1], step=numbers[2])
    if range_length(sweep) > MOST_VALUES:
        raise ValueError(f"the range has over {MOST_VALUES:,} values")
    return cast(ChoiceSweep(list=list(range_values(sweep))))


def _only_argument(arguments: tuple[Any, ...], by_name: Any) -> Any:
    if len(arguments) == 1:
        return arguments[0]
    return by_name


def _numbers(sweep: RangeSweep) -> list[Any]:
    return [sweep.start, sweep.stop, sweep.step]


def _as_written(sweep: RangeSweep) -> list[Fraction]:
    return [Fraction(str(number)) for number in _numbers(sweep)]


def _number_type(sweep: RangeSweep) -> type[int] | type[float]:
    if all(isinstance(number, int) for number in _numbers(sweep)):
        return int
    return float
