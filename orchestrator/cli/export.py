"""`export RUN DIR`"""

from orchestrator.cli.trained import load_model, model_parser
from orchestrator.terminal import note


def run(arguments: list[str]) -> None:
    parser = model_parser(
        "export", "Write a SavedModel with its preprocessing, which is an MLflow model too."
    )
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    options = parser.read(arguments)
    load_model(options).export(options.folder)
    note(f"Wrote {options.folder}. Its README.md says how to use it.")
