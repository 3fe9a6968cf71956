"""The commands that print a table of runs: `runs` and `compare`."""

import argparse
import io
import itertools
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.cli.arguments import Parser, print_json
from orchestrator.destinations import replacing_file
from orchestrator.errors import UserError, writing_to
from orchestrator.files import write_atomically
from orchestrator.reports.comparison import Comparison, compare
from orchestrator.reports.selection import Condition, select, sort_remark
from orchestrator.reports.summary import Summary
from orchestrator.reports.tables import csv_table, fold, output_width
from orchestrator.reports.text import comparison_text, runs_text
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, no_runs
from orchestrator.store.tracking.store import Query, Store
from orchestrator.terminal import note, terminal_width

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
        if options.limit is None and not (options.json or options.csv):
            options.limit = TERMINAL_ROWS
        if options.limit and options.limit < 0:
            self.error("--limit takes 0 or more")
        options.limit = options.limit or None
        return options


def print_csv(rows: Iterable[Mapping[str, Any]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(newline="")  # Windows would double the rows' carriage returns
    sys.stdout.write(csv_table(rows))


def list_runs(arguments: list[str]) -> None:
    parser = TableParser("runs", "List runs and sweeps, newest first.")
    examples = "such as status=finished, seed=0, 'name=digits*' or 'score>0.9'"
    parser.add_argument("filters", nargs="*", metavar="FILTER", help=examples)
    parser.add_argument("--sort", metavar="KEY", help="score, throughput, time, age, a setting or a metric")
    parser.add_argument("--reverse", action="store_true", help="reverse the order")
    parser.add_argument(
        "--trials", action="store_true", help="list trials too, as filters, --sort, --json and --csv do"
    )
    options = parser.read(arguments)
    conditions = [Condition.parse(text) for text in options.filters]

    store = open_store(options.tracking_uri, create=False)
    experiments = store.experiment_names() if store.exists else {}
    trials = any((options.trials, conditions, options.sort, options.json, options.csv))
    found: Iterable[Summary] = (
        Summary.of(run, experiments.get(run.experiment_id, "")) for run in store.search(Query(trials=trials))
    )
    if conditions or options.sort:
        found = select(list(found), conditions, options.sort)
        if options.sort and (remark := sort_remark(found, options.sort)):
            note("\n".join(fold(remark, terminal_width())))
    if options.reverse:
        found = list(found)[::-1]
    found = iter(found)
    shown = list(itertools.islice(found, options.limit))

    if options.json:
        print_json([_entry(one) for one in shown])
    elif options.csv:
        print_csv(_row(one) for one in shown)
    elif shown:
        print(runs_text(shown, output_width()))
        if next(found, None):
            print("... and more. --limit 0 shows all.")
    elif conditions:
        note("No run matches.")
    else:
        note(str(no_runs(store)))


def _entry(summary: Summary) -> dict[str, object]:
    run = summary.run
    return summary.facts() | {"params": summary.params, "metrics": run.metrics, "tags": run.tags}


def _row(summary: Summary) -> dict[str, object]:
    facts = summary.facts()
    logged = {**summary.params, **summary.run.metrics}
    # `name` is the run's; the setting of that name is the experiment.
    return facts | {key: value for key, value in logged.items() if key not in facts}


def compare_runs(arguments: list[str]) -> None:
    parser = TableParser("compare", "Compare runs, or the trials of a sweep.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run or a sweep: its id or a prefix, its name, last or best"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page with charts")
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    comparison = compare(store, [find_run(store, reference) for reference in options.runs])

    if options.json:
        content = comparison.as_dict(store)
        print_json(content | {key: content[key][: options.limit] for key in ("runs", "groups")})
    elif options.csv:
        print_csv(one.facts() | comparison.settings(one) for one in comparison.runs[: options.limit])
    else:
        print(comparison_text(comparison, output_width(), options.limit), flush=True)
    for warning in comparison.warnings:
        note("\n".join(fold(f"warning: {warning}", terminal_width())))
    if options.html:
        _write_page(store, comparison, options.html.expanduser())


def _write_page(store: Store, comparison: Comparison, file: Path) -> None:
    from orchestrator.reports.page import page_of

    fix = "Give --html a file that you can write."
    with replacing_file(file, fix) as unfinished:
        if file.suffix.lower() not in (".html", ".htm") and file.exists() and not _is_a_page(file):
            raise UserError(f"--html {file} would replace a file that is no page.\nName another file.")
        page = page_of(store, comparison)
        with writing_to(file, fix):
            write_atomically(unfinished, page)
    note(f"Wrote {file}")


def _is_a_page(file: Path) -> bool:
    """Return whether the file is HTML, or is empty as one that was just made for the page is."""
    opening = b"<!doctype html"
    with file.open("rb") as stream:
        return stream.read(len(opening)).lower() in (opening, b"")
