"""Fit the values of `script.args` to the parser that a script really uses, and check what it has parsed.

A script starts with words that were guessed from its source. Each parse replaces them by those that its
parser needs, so the script always gets what some command line would give it under Python.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.parsers import Flag, FlagParser, Parse, Reading
from orchestrator.config.flags import Passing, is_same_name, passing_of
from orchestrator.errors import UserError
from orchestrator.redaction import redact

_END_OF_FLAGS = "--"


@dataclass
class Request:
    """One value of `script.args`.

    Attributes:
        words: Those that stand for it in `sys.argv`.
        has_arrived: Whether a parser has given it to the script.
        was_passed_over: Whether a parser has run that could have taken it, and did not.
    """

    name: str
    value: Any
    words: list[str]
    has_arrived: bool = False
    was_passed_over: bool = False


class CommandLine:
    """Observes a script's parsers.

    Args:
        own_names: Tells the script's flags from those of libraries, in a parser that they share.

    Attributes:
        received: What the script got for each request that it has parsed.
        parsed: All that it has parsed from its command line, with the defaults.
    """

    def __init__(self, script: str, requests: Sequence[Request], own_names: Sequence[str]) -> None:
        self.script = script
        self.requests = requests
        self.received: dict[str, Any] = {}
        self.parsed: dict[str, Any] = {}
        self._own_names = own_names
        self._left_over: list[str] | None = None

    def read(self, parse: Parse) -> Reading:
        """Return the words to parse. This or their `finish` raises `UserError` if a request has no effect."""
        given = parse.words
        parser = FlagParser([])
        if self.requests:
            parser = parse.describe()
        is_whole = given == sys.argv[1:]
        is_from_argv = all(word in sys.argv for word in given)
        typed, carried = self._take_out_requests(given, is_from_argv)
        known_words, levels = _with_requests(typed, parser, carried)
        passings = {name: passing for level in levels for name, passing in level.items()}
        unknown = [request for request in carried if request.name not in passings]
        unknown_words = [word for request in unknown for word in request.words]
        words = _inserted(known_words, unknown_words)
        if is_whole:
            sys.argv[1:] = words  # for the script's children, and its own logs
            for request in carried:
                if request.name in passings:
                    request.words = list(passings[request.name].words)
        if parser.defers_commands:
            passings = levels[0]
        else:
            for request in unknown:
                request.was_passed_over = True
        is_recorded = is_whole or given == self._left_over or (is_from_argv and bool(given))
        finish = functools.partial(self._finish, parser, words, passings, is_recorded, parse.is_shared)
        return Reading(words, known_words, unknown_words, finish)

    def _take_out_requests(self, given: list[str], is_from_argv: bool) -> tuple[list[str], list[Request]]:
        """Return the other words, and the requests that were among them."""
        words = list(given)
        carried = []
        for request in reversed(self.requests):
            length = len(request.words)
            places = [at for at in range(len(words) + 1) if words[at : at + length] == request.words]
            if places and (request.words or is_from_argv):
                del words[places[-1] : places[-1] + length]
                carried.append(request)
        return words, carried[::-1]

    def _finish(
        self,
        parser: FlagParser,
        words: list[str],
        passings: Mapping[str, Passing],
        is_recorded: bool,
        is_shared: bool,
        values: Mapping[str, Any],
        left_over: Sequence[str],
    ) -> None:
        for request in self.requests:
            if request.name in passings:
                self._check(request, passings[request.name], values)
            elif not request.has_arrived:
                self._check_other_words(request, parser, words, values)
        if is_recorded:
            self._left_over = list(left_over)
            for name, value in values.items():
                if not callable(value) and (not is_shared or name in self._own_names):
                    self.parsed[name] = value

    def _check(self, request: Request, passing: Passing, values: Mapping[str, Any]) -> None:
        flag = passing.flag
        received = values.get(flag.dest)
        if flag.is_custom and received is None:
            received = request.value  # its action keeps the value elsewhere
        elif not passing.holds(received):
            asked = redact({request.name: request.value})[request.name]
            if asked is None:
                asked = "null"
            found = redact({request.name: received})[request.name]
            raise UserError(
                f"script.args.{request.name}={asked} cannot take effect: "
                f"{self.script} would get {flag.dest}={found!r}.\n{_advice(passing)}"
            )
        if flag.kind == "switch" and not is_same_name(request.name, flag.dest):
            received = request.value  # whether the switch was given
        self.received[request.name] = received
        request.has_arrived = True

    def _check_other_words(
        self, request: Request, parser: FlagParser, words: list[str], values: Mapping[str, Any]
    ) -> None:
        """Handle a parse of words that the script has rewritten, or of a list of its own."""
        try:
            passing = passing_of(request.name, request.value, parser.flags)
        except UserError:
            return
        if passing is None:
            return
        flag = passing.flag
        is_given = any(word.partition("=")[0] in flag.spellings for word in words)
        is_comparable = not flag.is_custom and (flag.kind != "value" or flag.value_type is not None)
        if (is_given or is_comparable) and passing.holds(values.get(flag.dest)):
            self._check(request, passing, values)
        else:
            request.was_passed_over = True


def _advice(passing: Passing) -> str:
    flag = passing.flag
    if flag.kind == "value" and passing.wanted is False and passing.words:
        return (
            f"Declare {flag.spellings[-1]} with action=argparse.BooleanOptionalAction, "
            "or give in quotes the text that the script reads as false."
        )
    if flag.kind == "value" and passing.wanted is True:
        return "Give in quotes the text that the script reads as true."
    if passing.words:
        return f"Its parser adds to the value of {flag.spellings[-1]} or replaces it. Look at its defaults."
    return "None of its flags gives that value. Add one that does, or change the default."


def _with_requests(
    typed: list[str], parser: FlagParser, requests: Sequence[Request]
) -> tuple[list[str], list[dict[str, Passing]]]:
    """Return the words with the requests in place, and the passings of the parser and of each sub-command."""
    passings = {}
    for request in requests:
        if passing := passing_of(request.name, request.value, parser.flags):
            passings[request.name] = passing
    place = _command_place(typed, parser)
    replaced = {passing.flag.dest for passing in passings.values()}
    own = _without(typed[:place], [flag for flag in parser.flags if flag.dest in replaced])
    # A list ends at the next flag, so it goes first where a positional argument may follow.
    in_order = list(passings.values())
    if place < len(typed) or parser.needs_flags_first:
        in_order.sort(key=lambda passing: not passing.flag.takes_several)
    added = [word for passing in in_order for word in passing.words]
    if place == len(typed):
        if parser.needs_flags_first:
            return [*added, *own], [passings]
        return _inserted(own, added), [passings]
    command = typed[place]
    rest, levels = _with_requests(typed[place + 1 :], parser.commands[command](), requests)
    return [*_inserted(own, added), command, *rest], [passings, *levels]


def _command_place(words: list[str], parser: FlagParser) -> int:
    """Return the index of the sub-command, or the number of words if there is none."""
    switches = {spelling for flag in parser.flags if flag.kind != "value" for spelling in flag.spellings}
    takes_value = {spelling for flag in parser.flags for spelling in flag.spellings} - switches
    for place, word in enumerate(words):
        is_a_value = place > 0 and words[place - 1] in takes_value
        if word in parser.commands and not is_a_value:
            return place
    return len(words)


def _without(words: list[str], flags: Sequence[Flag]) -> list[str]:
    """Leave out what was typed for these flags, as `script.args` wins. Where a list ends is not known."""
    lengths: dict[str, set[int | None]] = {}
    for flag in flags:
        for spelling in flag.spellings:
            lengths.setdefault(spelling, set()).add(_word_count(flag))
    kept = []
    place = 0
    end = _end_of_flags(words)
    while place < end:
        spelling, equals, _ = words[place].partition("=")
        if spelling in lengths and (equals or lengths[spelling] == {1}):
            place += 1
        elif lengths.get(spelling) == {2}:
            place += 2
        else:
            kept.append(words[place])
            place += 1
    return [*kept, *words[end:]]


def _word_count(flag: Flag) -> int | None:
    if flag.kind != "value" or flag.needs_equals:
        return 1
    if flag.takes_several or flag.is_custom:
        return None
    return 2


def _inserted(words: list[str], added: list[str]) -> list[str]:
    end = _end_of_flags(words)
    return [*words[:end], *added, *words[end:]]


def _end_of_flags(words: list[str]) -> int:
    if _END_OF_FLAGS in words:
        return words.index(_END_OF_FLAGS)
    return len(words)
