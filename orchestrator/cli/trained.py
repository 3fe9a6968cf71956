"""What the commands that use a trained model share."""

import argparse
from typing import TYPE_CHECKING

from orchestrator.cli.arguments import Parser
from orchestrator.errors import UserError
from orchestrator.terminal import note

if TYPE_CHECKING:
    from orchestrator.inference.trained_model import TrainedModel


def model_parser(command: str, description: str) -> Parser:
    parser = Parser(command, f"{description} RUN may also be a folder that `export` wrote.")
    parser.add_run()
    parser.add_checkpoint()
    return parser


def add_task_options(parser: Parser) -> None:
    parser.add_argument("--beam", type=int, metavar="N", help="replies to keep while decoding; 1 is greedy")
    parser.add_argument("--max-length", type=int, metavar="N", help="the most tokens in a reply")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="one of your own task's predict_options",
    )


def task_options(options: argparse.Namespace) -> dict[str, float]:
    chosen = {name: value for name in ("beam", "max_length") if (value := getattr(options, name)) is not None}
    for text in options.option:
        name, _, number = text.partition("=")
        try:
            chosen[name] = float(number)
        except ValueError:
            raise UserError(f"--option {text} is not possible: it must be NAME=NUMBER.") from None
    return chosen


def load_model(options: argparse.Namespace) -> "TrainedModel":
    from orchestrator.inference.loading import load

    model = load(options.run, options.checkpoint, options.tracking_uri)
    note(f"Using {model.description}.")
    return model
