"""`runs`: list runs and sweeps."""

import itertools
from collections.abc import Iterable

from orchestrator.cli.arguments import print_json
from orchestrator.cli.table_options import TableParser, print_csv, terminal_width
from orchestrator.reports.selection import Condition, select
from orchestrator.reports.summary import Summary
from orchestrator.reports.text import runs_text
from orchestrator.terminal import note
from orchestrator.tracking.lookup import no_runs
from orchestrator.tracking.session import open_store
from orchestrator.tracking.store import Query


def run(arguments: list[str]) -> None:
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
    found = iter(list(found)[::-1] if options.reverse else found)
    shown = list(itertools.islice(found, options.limit))

    if options.json:
        print_json([_entry(one) for one in shown])
    elif options.csv:
        print_csv(_row(one) for one in shown)
    elif shown:
        print(runs_text(shown, terminal_width()))
        if next(found, None):
            print("... and more. --limit 0 shows all.")
    else:
        note("No run matches." if conditions else str(no_runs(store)))


def _entry(summary: Summary) -> dict[str, object]:
    run = summary.run
    return summary.facts() | {"params": summary.params, "metrics": run.metrics, "tags": run.tags}


def _row(summary: Summary) -> dict[str, object]:
    facts, logged = summary.facts(), {**summary.params, **summary.run.metrics}
    # `name` is the run's; the setting of that name is the experiment.
    return facts | {key: value for key, value in logged.items() if key not in facts}
