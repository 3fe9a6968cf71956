"""`compare`: show how runs, or the trials of a sweep, differ and how they did."""

from pathlib import Path

from orchestrator.cli.arguments import print_json
from orchestrator.cli.table_options import TableParser, print_csv, terminal_width
from orchestrator.errors import UserError, writing_to
from orchestrator.files import write_atomically
from orchestrator.reports.comparison import Comparison, compare
from orchestrator.reports.tables import fold
from orchestrator.reports.text import comparison_text
from orchestrator.terminal import note
from orchestrator.tracking.lookup import find_run
from orchestrator.tracking.session import open_store
from orchestrator.tracking.store import Store


def run(arguments: list[str]) -> None:
    parser = TableParser("compare", "Compare runs, or the trials of a sweep.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run or a sweep: its id or a prefix, its name, last or best"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page with charts")
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    comparison = compare(store, [find_run(store, reference) for reference in options.runs])

    if options.json:
        content = comparison.as_dict()
        print_json(content | {key: content[key][: options.limit] for key in ("runs", "groups")})
    elif options.csv:
        print_csv(one.facts() | comparison.settings(one) for one in comparison.runs[: options.limit])
    else:
        print(comparison_text(comparison, terminal_width(), options.limit), flush=True)
    for warning in comparison.warnings:
        note("\n".join(fold(f"warning: {warning}", terminal_width())))
    if options.html:
        _write_page(store, comparison, options.html.expanduser())


def _write_page(store: Store, comparison: Comparison, file: Path) -> None:
    from orchestrator.reports.page import page_of

    page, fix = page_of(store, comparison), "Give --html a file that you can write."
    with writing_to(file, fix):
        if file.is_dir():
            raise UserError(f"Cannot write {file}: it is a folder.\n{fix}")
        write_atomically(file, page)
    note(f"Wrote {file}")
