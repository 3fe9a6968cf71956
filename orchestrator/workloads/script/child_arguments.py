"""Observe the parsers of a script's child process, which may be the only one that reads the arguments."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.compat.parsers import Parse, Reading, observe_parsers
from orchestrator.compat.patches import permanent
from orchestrator.workloads.script.command_line import CommandLine, Request


def observe_in_child(script: str, requests: Sequence[Request], receipts: Path) -> None:
    observe_parsers(permanent, functools.partial(read_in_child, CommandLine(script, requests, ()), receipts))


def read_in_child(line: CommandLine, receipts: Path, parse: Parse) -> Reading:
    """Read as the script's own process does, and add the names that have arrived to the file `receipts`."""
    reading = line.read(parse)

    def finish(values: Mapping[str, Any], left_over: Sequence[str]) -> None:
        awaited = [request for request in line.requests if not request.has_arrived]
        reading.finish(values, left_over)
        if names := [request.name for request in awaited if request.has_arrived]:
            with receipts.open("a", encoding="utf-8") as file:
                file.write("".join(f"{name}\n" for name in names))

    return dataclasses.replace(reading, finish=finish)
