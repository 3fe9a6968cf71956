"""Record the arguments that a script has parsed."""

import argparse
import functools
import json
import sys
from typing import Any

from orchestrator.redaction import redact
from orchestrator.scripts.session import ScriptRun, current_run


def log_parsed_arguments(script: ScriptRun) -> None:
    """Defaults too, which the command line does not show."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_and_log(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = parse(parser, args, namespace)
        if current_run() is script and (args is None or list(args) == sys.argv[1:]):
            values = {name: value for name, value in vars(parsed).items() if not callable(value)}
            values = redact(json.loads(json.dumps(values, default=str)))
            script.run.recorder.log_params({f"script.args.{name}": value for name, value in values.items()})
        return parsed, rest

    argparse.ArgumentParser.parse_known_args = parse_and_log  # type: ignore[method-assign,assignment]
