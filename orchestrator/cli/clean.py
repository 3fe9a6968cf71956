"""`clean`: show what caches and checkpoints take, and free what nothing needs."""

import sys
from collections import Counter
from collections.abc import Sequence

from orchestrator.cli.arguments import Parser, print_json
from orchestrator.reports.disk import Item, free, survey
from orchestrator.reports.tables import TableColumn, output_width, text_table
from orchestrator.store.tracking.connection import open_store
from orchestrator.terminal import byte_size, note

_CACHE_KEY = "data.cache_dir="


def run(arguments: list[str]) -> None:
    parser = Parser("clean", "Show what caches and checkpoints take, and offer to free what is not needed.")
    parser.add_argument("cache", nargs="?", metavar=f"{_CACHE_KEY}DIR", help="default: this folder's cache")
    parser.add_argument("--yes", "-y", action="store_true", help="free it without asking")
    parser.add_json()
    options = parser.read(arguments)
    if options.cache and not options.cache.startswith(_CACHE_KEY):
        parser.error(f"unrecognized arguments: {options.cache}")
    store = open_store(options.tracking_uri, create=False)
    items = survey(store, options.cache and options.cache.removeprefix(_CACHE_KEY))
    spare = sum(item.bytes for item in items if item.remove)

    if not options.json and items:
        print(_table(items), flush=True)
    is_confirmed = spare and (options.yes or (not options.json and _agrees(f"Free {byte_size(spare)}?")))
    freed = free(items) if is_confirmed else 0
    if freed:
        open_store(options.tracking_uri, create=False)  # removes the same checkpoints from MLflow's artifacts

    if options.json:
        print_json({"items": [_entry(item) for item in items], "spare_bytes": spare, "freed_bytes": freed})
    elif not spare:
        print("There is nothing to free.")
    elif not is_confirmed:
        print("Nothing was removed. --yes frees it without asking.")
    elif freed < spare:
        print(f"Freed {byte_size(freed)}. The rest turned out to be needed.")
    else:
        print(f"Freed {byte_size(freed)}.")


def _entry(item: Item) -> dict[str, object]:
    facts = {"kind": item.kind, "reason": item.reason, "path": item.path, "bytes": item.bytes}
    return facts | {"spare": bool(item.remove)}


def _table(items: Sequence[Item]) -> str:
    sizes: Counter[tuple[str, bool, str]] = Counter()
    for item in items:
        sizes[item.kind, bool(item.remove), item.reason] += item.bytes
    rows = sorted(sizes.items())
    columns = [
        TableColumn("what", [kind for (kind, _, _), _ in rows]),
        TableColumn("", [reason for (_, _, reason), _ in rows], folds=True),
        TableColumn(
            "stays", ["" if spare else byte_size(size) for (_, spare, _), size in rows], numeric=True
        ),
        TableColumn(
            "can go", [byte_size(size) if spare else "" for (_, spare, _), size in rows], numeric=True
        ),
    ]
    return text_table(columns, output_width())


def _agrees(question: str) -> bool:
    sys.stderr.write(f"{question} [y/N] ")
    sys.stderr.flush()
    try:
        answer = sys.stdin.readline() if sys.stdin else ""
    except OSError:
        answer = ""
    if not (answer and sys.stdin.isatty()):
        note("")  # no Enter key has ended the line
    return answer.strip().lower() in ("y", "yes")
