"""See that a script gets its `script.args` and `script.set`, and record what it got."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from orchestrator.compat.parsers import Parse, Reading, observe_parsers
from orchestrator.compat.patches import Patches
from orchestrator.compat.script_loading import calling_in_children
from orchestrator.config.script import Script
from orchestrator.errors import UserError
from orchestrator.redaction import redact
from orchestrator.workloads.script.child_arguments import observe_in_child, read_in_child
from orchestrator.workloads.script.command_line import CommandLine, Request
from orchestrator.workloads.script.constants import keep_constants
from orchestrator.workloads.script.session import ScriptRun


class _Refused(BaseException):
    """Ends a script that would not get a setting. No `except Exception` of the script's catches it."""


class ScriptArguments:
    """The arguments of one execution of a script."""

    def __init__(self, script: ScriptRun, source: Script, receipts: Path) -> None:
        requests = [Request(name, value, source.words(name)) for name, value in source.arguments().items()]
        own_names = [flag.dest for flag in source.flags.flags]
        self.line = CommandLine(str(source.path), requests, own_names)
        self.refusal: str | None = None
        self._recorder = script.run.recorder
        self._is_observable = source.flags.is_observable
        self._receipts = receipts
        self._process = os.getpid()
        self._recorded: set[str] = set()
        self._parsed: dict[str, Any] = {}

    def read(self, parse: Parse) -> Reading:
        if os.getpid() != self._process:
            return read_in_child(self.line, self._receipts, parse)
        with self._refusing():
            reading = self.line.read(parse)

        def finish(values: Mapping[str, Any], left_over: Sequence[str]) -> None:
            with self._refusing():
                reading.finish(values, left_over)
            self._record(self.line.received)
            self._parsed = _plain(self.line.parsed)  # a copy, as the script may change its lists

        return replace(reading, finish=finish)

    def before_results(self) -> None:
        """Stop a script whose parser has passed over a value, before it spends its time on training."""
        for request in self._missing():
            if request.was_passed_over:
                self.refuse(self._never_parsed(request))
        self.record()

    def record(self) -> None:
        """Record the defaults too. That waits, as a script may parse again with those of a config file."""
        missing = [request.name for request in self._missing()]
        passed = {request.name: request.value for request in self.line.requests}
        values = self._parsed | passed
        self._record({name: value for name, value in values.items() if name not in missing})

    def require_parsed(self) -> None:
        """Raise `UserError` if the script has ended without parsing a value."""
        for request in self._missing():
            raise UserError(self._never_parsed(request))

    def refuse(self, message: str) -> NoReturn:
        if os.getpid() != self._process:
            raise UserError(message)  # a pool would wait for ever for a worker that died
        self.refusal = message
        raise _Refused(message)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.refuse(str(error))

    def _missing(self) -> list[Request]:
        """Return the requests that no parser has taken, unless the script may read them in another way."""
        if not self._is_observable:
            return []
        missing = [request for request in self.line.requests if not request.has_arrived]
        if missing and self._receipts.exists():
            in_children = self._receipts.read_text("utf-8").splitlines()
            for request in missing:
                request.has_arrived = request.name in in_children
        return [request for request in missing if not request.has_arrived]

    def _never_parsed(self, request: Request) -> str:
        return (
            f"script.args.{request.name} has no effect: {self.line.script} has not parsed it.\n"
            "Check that the parser that declares it runs, and reads the command line: "
            "parse_args([]) does not."
        )

    def _record(self, values: Mapping[str, Any]) -> None:
        """Record each name once, since MLflow cannot change a param."""
        new = {name: value for name, value in values.items() if name not in self._recorded}
        if not new:
            return
        self._recorded.update(new)
        shown = redact(_plain(new))
        self._recorder.log_params({f"script.args.{name}": value for name, value in shown.items()})


@contextlib.contextmanager
def passing_settings(script: ScriptRun, source: Script, code: CodeType) -> Iterator[ScriptArguments]:
    """Execute `code` within this.

    Raises:
        UserError: A value of `script.args` or `script.set` would not take effect.
    """
    # Only a child that is first to parse a value creates this file.
    receipts = Path(tempfile.gettempdir(), f"orchestrator-arguments-{script.run.recorder.id}-{os.getpid()}")
    arguments = ScriptArguments(script, source, receipts)
    script.before_results = arguments.before_results
    with Patches() as patches:
        patches.callback(receipts.unlink, missing_ok=True)
        patches.callback(arguments.record)
        observe_parsers(patches, arguments.read)
        if requests := arguments.line.requests:
            in_child = functools.partial(observe_in_child, arguments.line.script, requests, receipts)
            patches.enter_context(calling_in_children(in_child))
        if script.run.config.script.set:
            keep_constants(patches, code, arguments.refuse)
        with contextlib.suppress(_Refused):
            yield arguments
        if arguments.refusal:  # also if it was raised in a thread, or caught by a bare `except`
            raise UserError(arguments.refusal)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in values.items():
        try:
            plain[name] = json.loads(json.dumps(value, default=str))
        except (TypeError, ValueError):  # such as a dictionary with tuples for keys
            plain[name] = str(value)
    return plain
