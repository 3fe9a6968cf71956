"""Patches of argparse, optparse, click, typer and absl, which show each parse to an observer."""

import argparse
import contextvars
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from orchestrator.compat.patches import Patches

_PLAIN_TYPES = (str, int, float, bool)
_TYPES_BY_NAME: dict[str | None, type] = {
    "text": str,
    "str": str,
    "string": str,
    "int": int,
    "integer": int,
    "float": float,
    "bool": bool,
    "boolean": bool,
}


@dataclass(frozen=True)
class Flag:
    """One option of a parser. A pair such as `--augment` and `--no-augment` is two, with one `dest`.

    Attributes:
        dest: The name under which the script gets the value.
        const: What a switch stores.
        value_type: `str`, `int`, `float` or `bool`, or None if other code converts the text.
        is_custom: Whether other code decides what is stored.
        takes_several: Whether several values follow the flag.
        repeats: Whether the flag is given once for each value.
        separator: What joins several values into one word.
        needs_equals: Whether the value must be joined to the flag by `=`.
        false_word: The text that is read as false.
    """

    spellings: tuple[str, ...]
    dest: str
    kind: Literal["value", "switch", "count"] = "value"
    const: Any = None
    default: Any = None
    value_type: type | None = None
    is_custom: bool = False
    takes_several: bool = False
    repeats: bool = False
    separator: str | None = None
    needs_equals: bool = False
    false_word: str = "False"


@dataclass(frozen=True)
class FlagParser:
    """What a parser accepts.

    Attributes:
        commands: Describes the parser of each sub-command.
        needs_flags_first: Whether all that follows a positional argument is positional too.
        defers_commands: Whether a sub-command's words are left to a later parse.
    """

    flags: Sequence[Flag]
    commands: Mapping[str, Callable[[], "FlagParser"]] = field(default_factory=dict)
    needs_flags_first: bool = False
    defers_commands: bool = False


@dataclass(frozen=True)
class Parse:
    """A parse that is about to start.

    Attributes:
        describe: Looks into the parser. A script that is passed no value has no need of that.
        is_shared: Whether libraries define flags in the parser too.
    """

    words: list[str]
    describe: Callable[[], FlagParser]
    is_shared: bool = False


@dataclass(frozen=True)
class Reading:
    """An observer's answer to a `Parse`.

    Attributes:
        words: What to parse.
        known_words: The same without `unknown_words`.
        unknown_words: Those of the observer's that are meant for another parser.
        finish: Takes the parsed values by `dest`, and the words that were left over.
    """

    words: list[str]
    known_words: list[str]
    unknown_words: list[str]
    finish: Callable[[Mapping[str, Any], Sequence[str]], None]


Observer = Callable[[Parse], Reading]
_is_in_argparse = contextvars.ContextVar("is_in_argparse", default=False)


def observe_parsers(patches: Patches, observer: Observer) -> None:
    """Show every parse to the observer. No library is imported for it."""
    for module, method, interceptor in (
        ("argparse", "ArgumentParser.parse_known_args", _parse_with_argparse),
        ("argparse", "ArgumentParser.parse_known_intermixed_args", _parse_with_argparse),
        ("optparse", "OptionParser.parse_args", _parse_with_optparse),
        ("click.core", "Command.make_context", _parse_with_click),
        ("typer._click.core", "Command.make_context", _parse_with_click),  # typer's own copy of click
        ("absl.flags", "FlagValues.__call__", _parse_with_absl),
    ):
        patches.intercept_on_import(module, method, functools.partial(interceptor, observer))


def _words_or_argv(words: Any) -> list[str]:
    if words is None:
        return sys.argv[1:]
    return list(words)


def _parse_with_argparse(
    observe: Observer, parse: Callable, parser: Any, args: Any = None, namespace: Any = None, **more: Any
) -> Any:
    if _is_in_argparse.get():
        return parse(parser, args, namespace, **more)
    reading = observe(Parse(_words_or_argv(args), lambda: _describe_argparse(parser)))
    token = _is_in_argparse.set(True)
    try:
        # An unknown flag is kept from it, as it could pass for the abbreviation of another.
        parsed, rest = parse(parser, reading.known_words, namespace, **more)
    finally:
        _is_in_argparse.reset(token)
    rest = [*rest, *reading.unknown_words]
    reading.finish(getattr(parsed, "__dict__", {}), rest)
    return parsed, rest


def _describe_argparse(parser: argparse.ArgumentParser) -> FlagParser:
    flags: list[Flag] = []
    commands = {}
    needs_flags_first = False
    for action in parser._actions:
        if action.option_strings:
            flags += _argparse_flags(action)
        elif isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                commands[name] = functools.partial(_describe_argparse, command)
        elif action.nargs == argparse.REMAINDER:
            needs_flags_first = True
    return FlagParser(flags, commands, needs_flags_first)


def _argparse_flags(action: argparse.Action) -> list[Flag]:
    flag = Flag(tuple(action.option_strings), action.dest, default=action.default)
    if isinstance(action, argparse._StoreConstAction):
        return [replace(flag, kind="switch", const=action.const)]
    if isinstance(action, argparse._CountAction):
        return [replace(flag, kind="count")]
    if action.nargs == 0:
        is_custom = not isinstance(action, argparse.BooleanOptionalAction)
        return switch_pair(replace(flag, is_custom=is_custom))
    is_custom = type(action) not in (argparse._StoreAction, argparse._AppendAction, argparse._ExtendAction)
    value_type: Any = action.type or str
    if is_custom or value_type not in _PLAIN_TYPES:
        value_type = None
    flag = replace(
        flag,
        value_type=value_type,
        is_custom=is_custom,
        takes_several=action.nargs not in (None, "?", 1),
        repeats=isinstance(action, argparse._AppendAction) and not isinstance(action, argparse._ExtendAction),
    )
    if action.type is bool:
        flag = replace(flag, false_word="")
    if action.nargs == "?" and not is_custom:
        return [flag, replace(flag, kind="switch", const=action.const)]
    return [flag]


def switch_pair(flag: Flag) -> list[Flag]:
    """Divide a flag's spellings into a switch for true and, if some negate the others, one for false."""
    negations = [f"--{no}{spelling[2:]}" for spelling in flag.spellings for no in ("no", "no-", "no_")]
    on = tuple(spelling for spelling in flag.spellings if spelling not in negations)
    off = tuple(spelling for spelling in flag.spellings if spelling in negations)
    return switches(flag, on, off)


def switches(flag: Flag, on: Sequence[str], off: Sequence[str]) -> list[Flag]:
    """Return the switches that store true and false, less one that has no spelling."""
    return [
        replace(flag, spellings=tuple(spellings), kind="switch", const=const)
        for spellings, const in ((on, True), (off, False))
        if spellings
    ]


def _parse_with_optparse(
    observe: Observer, parse: Callable, parser: Any, args: Any = None, values: Any = None
) -> Any:
    reading = observe(Parse(_words_or_argv(args), lambda: _describe_optparse(parser)))
    parsed, rest = parse(parser, reading.words, values)
    reading.finish(vars(parsed), rest)
    return parsed, rest


def _describe_optparse(parser: Any) -> FlagParser:
    flags = [_optparse_flag(option) for option in parser._get_all_options()]
    return FlagParser(flags, needs_flags_first=not parser.allow_interspersed_args)


def _optparse_flag(option: Any) -> Flag:
    spellings = (*option._long_opts, *option._short_opts)
    flag = Flag(spellings, option.dest or "", default=option.default)
    constants = {"store_true": True, "store_false": False, "store_const": option.const}
    if option.action in constants:
        return replace(flag, kind="switch", const=constants[option.action])
    if option.action == "count":
        return replace(flag, kind="count")
    if not option.takes_value():
        return replace(flag, kind="switch", const=True, is_custom=True)
    if option.action not in ("store", "append"):
        return replace(flag, takes_several=option.nargs > 1, is_custom=True)
    return replace(
        flag,
        value_type=_TYPES_BY_NAME.get(option.type),
        takes_several=option.nargs > 1,
        repeats=option.action == "append",
    )


def _parse_with_click(
    observe: Observer, parse: Callable, command: Any, info_name: Any, args: Any, *more: Any, **extra: Any
) -> Any:
    if extra.get("resilient_parsing"):  # as for a shell's completion
        return parse(command, info_name, args, *more, **extra)
    reading = observe(Parse(list(args), lambda: _describe_click(command, extra)))
    context = parse(command, info_name, list(reading.words), *more, **extra)
    reading.finish(context.params, context.args)
    return context


def _describe_click(command: Any, settings: Mapping[str, Any]) -> FlagParser:
    options = [param for param in command.params if param.param_type_name == "option"]
    commands = {
        name: functools.partial(_describe_click, each, {})
        for name, each in getattr(command, "commands", {}).items()
    }
    settings = {**command.context_settings, **settings}
    is_interspersed = settings.get("allow_interspersed_args", command.allow_interspersed_args)
    flags = [flag for option in options for flag in _click_flags(option)]
    return FlagParser(flags, commands, needs_flags_first=not is_interspersed, defers_commands=True)


def _click_flags(option: Any) -> list[Flag]:
    is_custom = option.callback is not None or not option.expose_value
    flag = Flag(tuple(option.opts), option.name, is_custom=is_custom)
    if option.count:
        return [replace(flag, kind="count")]
    if option.secondary_opts:
        return switches(flag, option.opts, option.secondary_opts)
    if option.is_flag:
        const = getattr(option, "flag_activation_value", getattr(option, "flag_value", True))
        return [replace(flag, kind="switch", const=const)]
    if not is_custom:
        click_type = getattr(option, "type", None)  # typer's newer options have none
        flag = replace(flag, value_type=_TYPES_BY_NAME.get(getattr(click_type, "name", None)))
    return [replace(flag, takes_several=option.nargs != 1, repeats=option.multiple)]


def _parse_with_absl(
    observe: Observer, parse: Callable, registry: Any, argv: Any, known_only: bool = False
) -> Any:
    if isinstance(argv, str | bytes) or not argv:
        return parse(registry, argv, known_only)  # which refuses it
    reading = observe(Parse(list(argv[1:]), lambda: _describe_absl(registry), is_shared=True))
    rest = parse(registry, [argv[0], *reading.words], known_only)
    reading.finish(registry.flag_values_dict(), rest[1:])
    return rest


def _describe_absl(registry: Any) -> FlagParser:
    flags = [_absl_flag(name, registry[name]) for name in registry]
    return FlagParser(flags, needs_flags_first=not registry.is_gnu_getopt())


def _absl_flag(name: str, flag: Any) -> Flag:
    kind = flag.flag_type()
    separator = None
    if kind.endswith("separated list of strings"):
        separator = ","
        if kind.startswith("whitespace"):
            separator = " "
    return Flag(
        (f"--{name}",),
        flag.name,
        value_type=_TYPES_BY_NAME.get(kind.removeprefix("multi ")),
        repeats=kind.startswith("multi "),
        separator=separator,
        needs_equals=flag.boolean,
    )
