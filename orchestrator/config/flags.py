"""The words that give a value of `script.args` to a parser, and whether the parser then has that value."""

import decimal
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.parsers import Flag
from orchestrator.errors import UserError


@dataclass(frozen=True)
class Passing:
    """How one value is passed.

    Attributes:
        wanted: What the flag's `dest` must hold afterwards.
        is_negated: Whether it must instead hold anything else, as when a switch is to be left off.
    """

    flag: Flag
    words: Sequence[str]
    wanted: Any
    is_negated: bool = False

    def holds(self, received: Any) -> bool:
        """Return whether a parsed value is the wanted one. The script's own conversion is taken on trust."""
        flag = self.flag
        if flag.is_custom and flag.kind == "switch" and (self.words or not isinstance(received, bool)):
            return True
        if self.is_negated:
            return not _is_same(received, self.wanted)
        if flag.kind == "count":
            return flag.is_custom or (received or 0) == self.wanted
        if self.wanted is False and not self.words:
            return not received
        if flag.kind == "switch":
            return _is_same(received, self.wanted)
        if not self.words:
            return _is_same(received, self.wanted) or not _leaves(received)
        if flag.value_type is None:
            are_truth_values = isinstance(received, bool) and isinstance(self.wanted, bool)
            return not are_truth_values or received == self.wanted
        if flag.value_type is str and self.wanted is False and isinstance(flag.default, bool):
            return False  # any text counts as true
        wanted = _leaves(self.wanted)
        if not flag.takes_several and not flag.repeats:
            wanted = [self.wanted]
        found = _leaves(received)
        if len(wanted) != len(found):
            return False
        return all(_is_read_as(flag, one, other) for one, other in zip(wanted, found, strict=True))


def flags_named(name: str, flags: Sequence[Flag]) -> list[Flag]:
    """Return the flags that are spelt like the name, or else those that store their value under it."""
    exact = [flag for flag in flags if {f"--{name}", f"-{name}"} & set(flag.spellings)]
    alike = [flag for flag in flags if any(is_same_name(name, each) for each in flag.spellings)]
    return exact or alike or [flag for flag in flags if is_same_name(name, flag.dest)]


def is_same_name(name: str, other: str) -> bool:
    return name.replace("-", "_") == other.lstrip("-").replace("-", "_")


def passing_of(name: str, value: Any, flags: Sequence[Flag]) -> Passing | None:
    """Return how to pass `script.args.NAME=VALUE`, or None if there is no such flag.

    Raises:
        UserError: The flag takes no such value.
    """
    named = flags_named(name, flags)
    if not named:
        return None
    first = named[0]
    related = [flag for flag in flags if flag.dest == first.dest]
    if all(flag.kind == "switch" for flag in named) and _names_the_switch(name, value, first):
        return _switched(name, value, first, related)
    for flag in related:
        if flag.kind == "switch" and _is_same(flag.const, value):
            return Passing(flag, [_spelling(flag)], value)
    for flag in [*named, *related]:
        if flag.kind == "value":
            return Passing(flag, _value_words(name, value, flag), value)
        if flag.kind == "count":
            return _counted(name, value, flag)
    if value is not None and all(isinstance(flag.const, bool) for flag in related):
        _require_truth_value(name, value, first)
    return Passing(first, [], value)  # it may be the default


def _names_the_switch(name: str, value: Any, switch: Flag) -> bool:
    """Return whether the value says if the switch is given, rather than what the script is to get."""
    if not is_same_name(name, switch.dest):
        return True
    is_spelt_so = any(is_same_name(name, spelling) for spelling in switch.spellings)
    return is_spelt_so and isinstance(value, bool) and not isinstance(switch.const, bool)


def _switched(name: str, value: Any, switch: Flag, related: Sequence[Flag]) -> Passing:
    _require_truth_value(name, value, switch)
    if value:
        return Passing(switch, [_spelling(switch)], switch.const)
    for flag in related:
        if flag.kind == "switch" and isinstance(switch.const, bool) and flag.const is (not switch.const):
            return Passing(flag, [_spelling(flag)], flag.const)
    return Passing(switch, [], switch.const, is_negated=True)


def _require_truth_value(name: str, value: Any, flag: Flag) -> None:
    if not isinstance(value, bool):
        raise UserError(
            f"script.args.{name}={value} is not possible: {_spelling(flag)} is a switch, so true or false."
        )


def _counted(name: str, value: Any, flag: Flag) -> Passing:
    wanted = value or 0
    if not isinstance(wanted, int) or wanted < 0:
        raise UserError(
            f"script.args.{name}={value} is not possible: {_spelling(flag)} is counted, so 0, 1, 2 and so on."
        )
    start = flag.default if isinstance(flag.default, int) else 0
    return Passing(flag, [_spelling(flag)] * (wanted - start), wanted)


def _value_words(name: str, value: Any, flag: Flag) -> list[str]:
    if value is None or (flag.value_type is str and isinstance(value, bool) and value is flag.default):
        return []
    if flag.false_word == "" and not all(leaf in (True, False) for leaf in _leaves(value)):
        _require_truth_value(name, value, flag)
    if not isinstance(value, list):
        return _occurrence(flag, [value])
    if flag.separator:
        return _occurrence(flag, [flag.separator.join(map(str, value))])
    is_nested = any(isinstance(item, list) for item in value)
    if flag.repeats and (is_nested or not flag.takes_several):
        return [word for item in value for word in _occurrence(flag, _leaves(item))]
    if flag.takes_several:
        return _occurrence(flag, value)
    return _occurrence(flag, [value])


def _occurrence(flag: Flag, values: list[Any]) -> list[str]:
    spelling = _spelling(flag)
    texts = [_text(flag, value) for value in values]
    if len(texts) != 1:
        return [spelling, *texts]
    # The value could otherwise be taken for a flag, or the next word for one more value.
    if not (flag.needs_equals or texts[0].startswith("-") or flag.takes_several):
        return [spelling, texts[0]]
    if len(spelling) == 2 and texts[0]:
        return [spelling + texts[0]]
    return [f"{spelling}={texts[0]}"]


def _text(flag: Flag, value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if value is False or (flag.false_word == "" and value == 0):
        return flag.false_word
    if isinstance(value, float) and flag.value_type is int and value.is_integer():
        return str(int(value))
    if isinstance(value, float) and flag.value_type is float and flag.takes_several and value < 0:
        return f"{decimal.Decimal(str(value)):f}"  # argparse takes -1e-05 for a flag
    return str(value)


def long_spelling(spellings: Sequence[str]) -> str:
    """Return the first spelling with two dashes, or else the first."""
    return next((spelling for spelling in spellings if spelling.startswith("--")), spellings[0])


def _spelling(flag: Flag) -> str:
    return long_spelling(flag.spellings)


def _is_read_as(flag: Flag, wanted: Any, found: Any) -> bool:
    if flag.value_type is bool:
        return isinstance(wanted, str) or found == wanted
    assert flag.value_type
    try:
        converted = flag.value_type(_text(flag, wanted))
    except ValueError:
        return isinstance(found, flag.value_type)  # the parser reads more, as absl does 0x10
    return repr(converted) == repr(found)  # NaN too


def _is_same(one: Any, other: Any) -> bool:
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    if value is None:
        return []
    return [value]
