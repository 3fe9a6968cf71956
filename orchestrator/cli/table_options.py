"""The options and the output that `runs` and `compare` share."""

import argparse
import io
import shutil
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.cli.arguments import Parser
from orchestrator.reports.tables import csv_table

TERMINAL_ROWS = 25


class TableParser(Parser):
    """`limit` arrives as a number of rows, or as None for all."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description)
        self.add_json()
        self.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
        self.add_argument(
            "--limit",
            type=int,
            metavar="N",
            help=f"rows to show, 0 for all; default: {TERMINAL_ROWS} as text",
        )

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options = super().read(arguments)
        if options.json and options.csv:
            self.error("choose one of --json and --csv")
        if options.limit is None:
            options.limit = 0 if options.json or options.csv else TERMINAL_ROWS
        if options.limit < 0:
            self.error("--limit takes 0 or more")
        options.limit = options.limit or None
        return options


def terminal_width() -> int:
    return max(shutil.get_terminal_size((80, 24)).columns, 40)


def print_csv(rows: Iterable[Mapping[str, Any]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(newline="")  # Windows would double the rows' carriage returns
    sys.stdout.write(csv_table(rows))
