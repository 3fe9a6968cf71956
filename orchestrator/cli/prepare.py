"""`prepare`: build the store of a config's data, and say what is in it."""

from orchestrator.cli.arguments import Parser, print_json
from orchestrator.config.compose import compose
from orchestrator.terminal import warn


def run(arguments: list[str]) -> None:
    parser = Parser("prepare", "Prepare the data, without training.", has_store=False)
    parser.add_overrides()
    parser.add_json()
    options = parser.read(arguments)
    config = compose(options.overrides, options.config_dir)
    from orchestrator.workloads.configured.data import prepare_anew

    dataset = prepare_anew(config, describe=False)
    if options.json:
        print_json(dataset.summary())
    else:
        print(dataset.headline(), *dataset.description(), sep="\n", flush=True)
    for warning in dataset.warnings():
        warn(warning)
