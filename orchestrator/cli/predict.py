"""`predict RUN INPUT`"""

import glob
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.cli.trained import add_task_options, load_model, model_parser, task_options
from orchestrator.errors import UserError
from orchestrator.terminal import count, note

_PROGRESS_EVERY_S = 10


def run(arguments: list[str]) -> None:
    parser = model_parser("predict", "Write the input's columns and a prediction for each row.")
    parser.add_argument(
        "input", metavar="INPUT", help="a file, a folder or a glob, in any form that training takes"
    )
    parser.add_argument(
        "--output",
        "-o",
        metavar="FILE",
        help=".csv, .tsv, .jsonl, .json or .parquet; default: CSV on standard output",
    )
    parser.add_argument("--embeddings", action="store_true", help="also write each text's vector")
    add_task_options(parser)
    parser.add_json()
    options = parser.read(arguments)
    from orchestrator.inference.prediction_files import check_output, print_tables, write_file

    output = Path(options.output).expanduser() if options.output else None
    if output:
        if options.json:
            parser.error("choose one of --json and --output; a FILE that ends in .json gets JSON")
        check_output(output, options.input)
    _refuse_a_sentence(options.input)
    chosen = task_options(options)
    model = load_model(options)
    rows = 0

    def counted() -> Iterator[Any]:
        nonlocal rows
        said_at = time.monotonic()
        for table in model.stream(options.input, options.embeddings, **chosen):
            rows += len(table)
            yield table
            if output and time.monotonic() - said_at > _PROGRESS_EVERY_S:
                note(f"{rows:,} rows so far")
                said_at = time.monotonic()

    if output:
        write_file(counted(), output)
        note(f"Wrote {count(rows, 'prediction')} to {output}.")
    else:
        print_tables(counted(), options.json)


def _refuse_a_sentence(given: str) -> None:
    has_no_sign_of_a_path = " " in given and not re.search(r"[/\\*]|\.\w+$", given)
    if has_no_sign_of_a_path and not os.path.exists(given) and not glob.glob(given):
        raise UserError(
            f"There is no file or folder {given}.\n"
            "To predict for a text, put it in a file below its column's name. `chat RUN` talks to a chatbot."
        )
