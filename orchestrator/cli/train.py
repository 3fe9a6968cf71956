"""The default command: train or sweep, or hand an inspection flag to Hydra."""

import argparse
import importlib.metadata
from pathlib import Path
from typing import NoReturn

from orchestrator.cli.arguments import add_trust_option
from orchestrator.cli.main import COMMANDS
from orchestrator.compat.hydra import get_args_parser
from orchestrator.config import overrides as syntax
from orchestrator.config.compose import compose, sweeper_params, with_model_defaults
from orchestrator.config.group_choices import app_for_choices
from orchestrator.config.search_path import groups
from orchestrator.errors import UserError
from orchestrator.terminal import note


def run(arguments: list[str]) -> None:
    if not arguments:
        print(usage())
        return
    if arguments == ["--version"]:
        print(f"orchestrator {_version()}")
        return
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    for flag in ("config_path", "config_name", "experimental_rerun", "shell_completion"):
        if getattr(options, flag):
            raise UserError(
                f"--{flag.replace('_', '-')} is not supported.\n"
                "Put your configs in conf/, or pass --config-dir."
            )
    if options.help or options.hydra_help or options.cfg or options.info:
        _inspect(parser, options)
    elif options.multirun:
        from orchestrator.cli import sweep

        sweep.run(options.overrides, options.config_dir)
    else:
        _train(options)


def _train(options: argparse.Namespace) -> None:
    config = compose(options.overrides, options.config_dir)
    if config.script.path:
        raise UserError(f"To run a script: python -m orchestrator run {config.script.path}")
    if _states_a_sweep(options):
        note("Training one run. Add -m to run the sweep that this config describes.")
    from orchestrator.cli.closing import point_to_table_model, report
    from orchestrator.jobs.spec import JobSpec
    from orchestrator.jobs.train import start

    words = options.overrides
    if options.config_dir:
        words = ["--config-dir", options.config_dir, *words]
    report(start(JobSpec(config, overrides=words)), config, config.tracking.uri)
    point_to_table_model(config)


def usage() -> str:
    lines = {
        "+experiment=NAME [overrides]": "train, or continue an unfinished run",
        "-m +experiment=NAME key=a,b": "sweep",
        **{f"{name} {shape}": purpose for name, (_, shape, purpose) in COMMANDS.items()},
        "COMMAND --help": "list a command's options",
        "--help": "list the config groups and keys",
    }
    commands = "\n".join(f"  {shape:<30}{purpose}" for shape, purpose in lines.items())
    experiments = ", ".join(groups()["experiment"])
    return (
        f"usage: python -m orchestrator ...\n\n{commands}\n\nExperiments: {experiments}\n"
        "Try: python -m orchestrator +experiment=digits"
    )


def _version() -> str:
    try:
        return importlib.metadata.version("orchestrator")
    except importlib.metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _states_a_sweep(options: argparse.Namespace) -> bool:
    has_own_files = options.config_dir or Path("conf").is_dir()  # none of ours states one
    return bool(has_own_files and sweeper_params(options.overrides, options.config_dir))


def _inspect(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.multirun:
        swept = [text for text in options.overrides if syntax.parse(text).is_sweep_override()]
        options.overrides = [text for text in options.overrides if text not in swept]
        if swept:
            note(f"This is the config that the sweep starts from, without {' '.join(swept)}.")
    compose(options.overrides, options.config_dir)  # for our messages in place of Hydra's tracebacks
    app = app_for_choices(options.overrides, options.config_dir)
    overrides = with_model_defaults(app, options.overrides, options.config_dir)
    options.overrides = [syntax.quoted(text) for text in overrides]
    if options.help:
        print(usage(), end="\n\n")
        app.app_help("config", parser, options)
    elif options.hydra_help:
        app.hydra_help("config", parser, options)
    elif options.cfg:
        app.show_cfg("config", options.overrides, options.cfg, options.package, options.resolve)
    else:
        app.show_info(options.info, "config", options.overrides)


def _refuse(message: str) -> NoReturn:
    raise UserError(f"{message}\nRun with --help to see what there is.")
