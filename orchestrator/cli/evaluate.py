"""`evaluate RUN [INPUT]`"""

from orchestrator.cli.arguments import print_json
from orchestrator.cli.trained import load_model, model_parser


def run(arguments: list[str]) -> None:
    parser = model_parser("evaluate", "Score a run on its validation and test rows, or on a file.")
    parser.add_argument(
        "input", nargs="?", metavar="INPUT", help="rows with the target, in any form that training takes"
    )
    parser.add_json()
    options = parser.read(arguments)
    model = load_model(options)
    scores = model.evaluate(options.input)
    if options.json:
        print_json({"id": model.run_id, "name": model.name, "step": model.step, "metrics": scores})
        return
    from orchestrator.training.callbacks.display import number_text

    for name, value in scores.items():
        print(f"{name:<{max(map(len, scores))}}  {number_text(value)}")
