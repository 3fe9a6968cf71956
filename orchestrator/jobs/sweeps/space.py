"""What a sweep varies, read from Hydra's override syntax."""

import contextlib
import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config import overrides as syntax
from orchestrator.config.compose import sweeper_params
from orchestrator.config.ranges import MOST_VALUES, range_values
from orchestrator.config.schema import schema_keys
from orchestrator.config.script import Script, is_passed_to_script
from orchestrator.config.search_path import ConfigDir, groups
from orchestrator.config.spelling import typed_choices
from orchestrator.errors import UserError
from orchestrator.redaction import value_without_secrets
from orchestrator.reports import wording

LONGEST_NAME = 200
# These describe the sweep as a whole.
_NOT_SWEPT = (
    "search",
    "tracking",
    "ray",
    "hydra",
    "name",
    "run_name",
    "resume",
    "device.select",
    "script.path",
)

# One value for each swept key, as it is written after the `=` of an override.
Choices = dict[str, str]


@dataclass(frozen=True)
class SearchAxis:
    """A list of values, or an interval when there are `bounds`."""

    prefix: str = ""  # the override's `+` or `++`
    values: tuple[str, ...] = ()
    ordered: bool = False
    bounds: tuple[float, float] | None = None
    log: bool = False
    integer: bool = False

    def text_within(self, number: float) -> str:
        """Return the number with six digits, moved into the interval."""
        assert self.bounds
        low, high = self.bounds
        return str(min(max(float(f"{number:.6g}"), low), high))

    def joined(self, newer: "SearchAxis") -> "SearchAxis":
        """Join two lists. An interval replaces what was there, and is replaced."""
        if self.bounds or newer.bounds:
            return newer
        values = tuple(dict.fromkeys(self.values + newer.values))
        return replace(self, values=values, ordered=newer.ordered and values == newer.values)


@dataclass(frozen=True)
class Space:
    fixed: tuple[str, ...]
    axes: Mapping[str, SearchAxis]

    @property
    def size(self) -> int | None:
        """The number of configs, or None when an interval makes them endless."""
        if any(axis.bounds for axis in self.axes.values()):
            return None
        return math.prod(len(axis.values) for axis in self.axes.values())

    def corners(self) -> Iterator[Choices]:
        """Yield every config of a grid, in Hydra's order. An interval counts as its two ends."""
        ends = [axis.values or tuple(map(str, axis.bounds or ())) for axis in self.axes.values()]
        return (dict(zip(self.axes, values, strict=True)) for values in itertools.product(*ends))

    def each_value(self) -> Iterator[Choices]:
        """Yield few configs that between them hold every listed value and the ends of every interval."""
        first = next(self.corners())
        yield first
        for key, axis in self.axes.items():
            ends = (axis.values[0], axis.values[-1]) if axis.ordered else axis.values or axis.bounds or ()
            yield from ({**first, key: str(value)} for value in ends[1:])

    def overrides(self, choices: Choices) -> list[str]:
        chosen = [f"{self.axes[key].prefix}{key}={value}" for key, value in choices.items()]
        return [text for text in self.fixed if syntax.key_of(text) not in choices] + chosen

    def labels(self) -> dict[str, str]:
        return wording.labels(self.axes)

    def name(self, choices: Choices) -> str:
        labels = self.labels()
        name = ",".join(f"{labels[key]}={self.shown(key, value)}" for key, value in choices.items())
        return name[:LONGEST_NAME] or "trial"

    def shown(self, key: str, value: str) -> str:
        if self.axes[key].bounds and not self.axes[key].integer:
            with contextlib.suppress(ValueError):
                return f"{float(value):.4g}"
        return value_without_secrets(key, value).replace("'", "")


def space_of_command(overrides: Sequence[str], config_dir: ConfigDir) -> Space:
    """Return the command line's sweep, on top of its experiment file's."""
    return read_space([*sweeper_params(overrides, config_dir), *overrides], config_dir)


def read_space(overrides: Sequence[str], config_dir: ConfigDir, swept: Collection[str] = ()) -> Space:
    """Sort overrides into fixed and swept. One value of a key that is already `swept` is one more to try."""
    fixed = []
    axes = {}
    for key, text in {syntax.key_of(text): text for text in overrides}.items():
        override = syntax.parse(text)
        if not override.is_sweep_override() and key not in swept:
            fixed.append(syntax.quoted(text, multirun=True))
        elif key in _NOT_SWEPT or key.partition(".")[0] in _NOT_SWEPT:
            raise UserError(f"{key} cannot differ between trials.\nGive one value, or a list in brackets.")
        else:
            prefix = text[: len(text) - len(text.lstrip("+"))]
            axes[key] = replace(_axis(key, override, config_dir), prefix=prefix)
    return Space(tuple(fixed), axes)


def _axis(key: str, override: Any, config_dir: ConfigDir) -> SearchAxis:
    if not override.is_sweep_override():
        return SearchAxis(values=tuple(_as_typed(key, override, [override.get_value_element_as_str()])))
    sweep = override.value()
    typed = override.input_line.lstrip("+")
    tags: set[str] = getattr(sweep, "tags", set())
    if override.is_interval_sweep() and tags <= {"log"}:
        return _interval(key, sweep, log=bool(tags))
    if tags:
        raise UserError(f"{typed}: the only tag is log, and it goes on an interval.")
    if hasattr(sweep, "include"):
        if key not in groups(config_dir):
            raise UserError(f"{key} is not a config group, so glob() has nothing to match.\nList the values.")
        values = sweep.filter(groups(config_dir)[key])
    elif override.is_range_sweep():
        values = [str(number) for number in itertools.islice(range_values(sweep), MOST_VALUES + 1)]
        if sweep.shuffle:
            random.shuffle(values)
    else:
        values = _as_typed(key, override, list(override.sweep_string_iterator()))
    if not values:
        raise UserError(f"{typed} gives no value to try.")
    if len(values) > MOST_VALUES:
        raise UserError(f"{typed} gives over {MOST_VALUES:,} values.\nUse interval(low,high).")
    return SearchAxis(
        values=tuple(dict.fromkeys(values)), ordered=override.is_range_sweep() and not sweep.shuffle
    )


def _as_typed(key: str, override: Any, values: list[str]) -> list[str]:
    """Keep the spelling of a script's values until `as_received` knows whether it takes `1.10` as text."""
    if not is_passed_to_script(key):
        return values
    typed = override.get_value_string()
    texts = typed_choices(typed)
    singles = {text: syntax.parse(f"{key}={text}") for text in texts}
    if len(texts) != len(values) or any(single.is_sweep_override() for single in singles.values()):
        return values  # a range or a cast has made them
    places = {value: place for place, value in enumerate(values)}
    if typed.startswith(("sort", "shuffle")):
        texts.sort(key=lambda text: places.get(singles[text].get_value_element_as_str(), len(values)))
    # Hydra's functions drop quotes, which a plain word does not need.
    plain = {
        text: str(word)
        for text, single in singles.items()
        if (word := single.value()) in values and syntax.parse(f"{key}={word}").value() == word
    }
    return [plain.get(text, text) for text in texts]


def as_received(space: Space, script: Script) -> Space:
    """Write the swept values as the script gets them. Those that it cannot tell apart become one."""
    axes = dict(space.axes)
    for key, axis in space.axes.items():
        if is_passed_to_script(key) and not axis.ordered:
            values = (_received_text(key, text, script) for text in axis.values)
            axes[key] = replace(axis, values=tuple(dict.fromkeys(values)))
    return Space(space.fixed, axes)


def _received_text(key: str, text: str, script: Script) -> str:
    override = syntax.parse(f"{key}={text}", multirun=False)
    meant = script.as_meant(key, override.value(), text)
    if isinstance(meant, int | float):
        return str(meant)
    usual = override.get_value_element_as_str()
    return usual if meant == script.as_meant(key, override.value(), usual) else text


def _interval(key: str, sweep: Any, log: bool) -> SearchAxis:
    low = sweep.start
    high = sweep.end
    integer = isinstance(low, int) or (key in schema_keys() and schema_keys()[key].options == (int,))
    if integer and math.isfinite(high - low):
        low = math.ceil(low)
        high = math.floor(high)
    if not (math.isfinite(high - low) and low < high) or (log and low <= 0):
        raise UserError(
            f"{key}: an interval needs a low end under its high end, and above 0 with tag(log, ...)."
        )
    return SearchAxis(bounds=(low, high), log=log, integer=integer)
