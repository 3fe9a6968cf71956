"""The commands that use a trained model: `predict`, `chat`, `evaluate` and `export`."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cli.arguments import Parser, print_json
from orchestrator.destinations import replacing_file
from orchestrator.errors import UserError
from orchestrator.terminal import count, note, score_text

if TYPE_CHECKING:
    import pyarrow as pa

    from orchestrator.inference.converted_model import ConvertedModel
    from orchestrator.inference.trained_model import TrainedModel

_PROGRESS_EVERY_S = 10


def _model_parser(command: str, description: str) -> Parser:
    parser = Parser(command, f"{description} RUN may also be a folder that `export` wrote.")
    parser.add_run()
    parser.add_checkpoint()
    return parser


def _add_prediction_options(parser: Parser) -> None:
    parser.add_argument(
        "--provider",
        metavar="NAME",
        help="for an ONNX export, onnxruntime's provider, such as cuda or directml; default: cpu",
    )
    parser.add_argument("--beam", type=int, metavar="N", help="replies to keep while decoding; 1 is greedy")
    parser.add_argument("--max-length", type=int, metavar="N", help="the most tokens in a reply")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="one of your own task's predict_options",
    )


def _task_options(options: argparse.Namespace) -> dict[str, float]:
    chosen = {name: value for name in ("beam", "max_length") if (value := getattr(options, name)) is not None}
    for text in options.option:
        name, _, number = text.partition("=")
        try:
            chosen[name] = float(number)
        except ValueError:
            raise UserError(f"--option {text} is not possible: it must be NAME=NUMBER.") from None
    return chosen


def _load_model(options: argparse.Namespace) -> "TrainedModel | ConvertedModel":
    from orchestrator.inference.loader import load

    model = load(options.run, options.checkpoint, options.tracking_uri, getattr(options, "provider", None))
    note(f"Using {model.description}.")
    return model


def predict(arguments: list[str]) -> None:
    parser = _model_parser("predict", "Write the input's columns and a prediction for each row.")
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
    _add_prediction_options(parser)
    parser.add_json()
    options = parser.read(arguments)
    from orchestrator.inference.prediction_files import check_output, print_tables, write_file

    chosen = _task_options(options)

    def predictions() -> Iterator["pa.Table"]:
        yield from _load_model(options).stream(options.input, options.embeddings, **chosen)

    if not options.output:
        print_tables(predictions(), ".json" if options.json else ".csv")
        return
    if options.json:
        parser.error("choose one of --json and --output; a FILE that ends in .json gets JSON")
    output = Path(options.output).expanduser()
    check_output(output, options.input)
    counts: list[int] = []
    with replacing_file(output, "Choose another --output.") as unfinished:
        write_file(_counted(predictions(), counts), unfinished)
    note(f"Wrote {count(sum(counts), 'prediction')} to {output}.")


def _counted(tables: Iterator["pa.Table"], counts: list[int]) -> Iterator["pa.Table"]:
    """Add each table's number of predictions to `counts`, and show the progress from time to time."""
    from orchestrator.inference.outputs import is_prediction

    said_at = None
    for table in tables:
        # The predictions follow the input's own columns.
        column = next(filter(is_prediction, reversed(table.column_names)))
        counts.append(len(table) - table[column].null_count)
        said_at = said_at or time.monotonic()
        yield table
        if time.monotonic() - said_at > _PROGRESS_EVERY_S:
            note(f"{sum(counts):,} rows so far")
            said_at = time.monotonic()


def chat(arguments: list[str]) -> None:
    parser = _model_parser("chat", "Read a line, write the reply as a line.")
    _add_prediction_options(parser)
    options = parser.read(arguments)
    chosen = _task_options(options)
    model = _load_model(options)
    if not model.can_chat:
        raise UserError(
            f"{model.name} does not answer text with text. Use predict, or train +experiment=chatbot."
        )
    model.check_options(chosen)
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    lines = _typed_lines() if is_typed else sys.stdin
    for line in lines:
        # One line out for each line in, whatever the reply holds, so that a program can pair them.
        question = line.lstrip("\ufeff").strip()
        reply = model.reply(question, **chosen) if question else ""
        print(" ".join(reply.splitlines()), flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    note("Type a line. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def evaluate(arguments: list[str]) -> None:
    parser = _model_parser("evaluate", "Score a run on its validation and test rows, or on a file.")
    parser.add_argument(
        "input", nargs="?", metavar="INPUT", help="rows with the target, in any form that training takes"
    )
    parser.add_json()
    options = parser.read(arguments)
    model = _load_model(options)
    scores = model.evaluate(options.input)
    if options.json:
        print_json({"id": model.run_id, "name": model.name, "step": model.step, "metrics": scores})
        return
    width = max(map(len, scores), default=0)
    for name, value in scores.items():
        print(f"{name:<{width}}  {score_text(value)}")


def export(arguments: list[str]) -> None:
    from orchestrator.inference.exports.registry import DEFAULT_FORMAT, FORMATS, find_format

    parser = _model_parser(
        "export", "Write the model with its preprocessing, once it has answered as the run does."
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format", default=DEFAULT_FORMAT, metavar="|".join(FORMATS), help=f"default: {DEFAULT_FORMAT}"
    )
    parser.add_argument(
        "--check-on", metavar="INPUT", help="the rows to compare on; default: some of the run's own"
    )
    options = parser.read(arguments)
    find_format(options.format).require_converter()  # before TensorFlow takes its seconds
    _load_model(options).export(options.folder, options.format, options.check_on)
    note(f"Wrote {options.folder}. Its README.md says how to use it.")
