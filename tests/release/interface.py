"""Read the interface off the running package, as flat facts that a later version may only add to.

`interface-0.1.0.json` holds the facts of version 0.1.0.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

import orchestrator
from tests.release.project import FINISHED, SWEEP_NAME, client, json_of, output_of, run_named, unpack

PRESENT = True
_HYDRA_FLAGS = [
    *["--version", "-h", "--hydra-help", "--info defaults", "-i defaults", "-c job -p trainer"],
    *["--cfg job --resolve --package trainer", "-m seed=0,1 --cfg job", "--multirun seed=0,1 --cfg job"],
    *["--config-dir . --cfg job", "-cd . --cfg job"],
]
_JSON_COMMANDS = {
    "runs": [],
    "compare": [SWEEP_NAME],
    "clean": [],
    "prepare": FINISHED["price"].split(),
    "predict": ["text", "new.csv"],
    "evaluate": ["price"],
    "diagnose": ["slow"],
}


def commands(cli):
    """Each command, and each flag that its help lists with the number of values that it takes."""
    facts = {flags: cli(*flags.split()).returncode for flags in _HYDRA_FLAGS}
    for command in re.findall(r"^  ([a-z]+) ", output_of(cli), re.MULTILINE):
        facts[command] = PRESENT
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            text.write(cli(command, "--help").stdout)
        for line in re.findall(r"^  (-\S.*?)(?:  |$)", text.getvalue(), re.MULTILINE):
            spellings = [spelling.split() for spelling in line.split(", ")]
            facts |= {f"{command} {flag}": len(spellings[-1]) - 1 for flag, *_ in spellings}
    return facts


def group_options(cli):
    """Each as the override that chooses it."""
    listed = output_of(cli, "--help").partition("Choose from a group")[2].partition("Override any")[0]
    return [
        f"{'+' * (group == 'experiment')}{group}={option}"
        for group, options in re.findall(r"^(\w+): (.+)$", listed, re.MULTILINE)
        for option in options.split(", ")
    ]


def config(cli, *overrides):
    return dict(_leaves(yaml.safe_load(output_of(cli, *overrides, "--cfg", "job"))))


def _leaves(section, prefix=""):
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def json_fields(cli):
    unpack()
    facts = {}
    for command, arguments in _JSON_COMMANDS.items():
        facts |= _fields(json_of(cli, command, *arguments), command)
    return facts


def doctor_fields(cli):
    """Its status is left aside: a machine with a problem gives the same fields."""
    return dict.fromkeys(_fields(json.loads(cli("doctor", "--json").stdout), "doctor"), PRESENT)


def _fields(value, path):
    """The path of each field, and the type of each that is not null."""
    facts = {path: PRESENT}
    if value is not None:
        facts[f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"] = PRESENT
    if isinstance(value, list):
        for item in value:
            facts |= _fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.startswith(("runs[].params", "runs[].metrics", "runs[].tags")):
        for name, item in value.items():
            facts |= _fields(item, f"{path}.{name}")
    return facts


def new_run(cli):
    """The names that a new run logs, and the Python objects that train and load it."""
    unpack()
    result = orchestrator.train([*FINISHED["slow"].split(), "hooks=[]", "run_name=new"])
    run = run_named("new")
    names = {
        # Whether the machine is sampled during so short a run is a matter of timing.
        "metric": [name for name in run.data.metrics if not name.startswith("system/")],
        "tag": run.data.tags,
        "param": run.data.params,
        "artifact": [Path(entry.path).name for entry in client().list_artifacts(result.id)],
    }
    facts = {f"{kind} {name}": PRESENT for kind, found in names.items() for name in sorted(found)}
    return facts | _members("train()", result) | _members("load()", orchestrator.load("new"))


def python_names(paths):
    """What each dotted path leads to: its signature and, for a class of `__all__`, its members."""
    facts = {f"__all__ has {name}": PRESENT for name in orchestrator.__all__}
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):  # then its facts are missing
            found = pkgutil.resolve_name(path)
            facts[path] = PRESENT
            if callable(found):
                facts |= signature(path, found.__init__ if _is_model(found) else found)
            if inspect.isclass(found) and path.count(".") == 1:
                facts |= _members(path, found)
    return facts


def _is_model(found):
    return inspect.isclass(found) and hasattr(found, "trainable_variables")


def _members(owner, found):
    kind = found if inspect.isclass(found) else type(found)
    annotated = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    facts = {}
    for name in sorted(name for name in {*dir(found), *annotated} if not name.startswith("_")):
        facts[f"{owner}.{name}"] = PRESENT
        member = getattr(found, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            facts |= signature(f"{owner}.{name}", member)
        elif found is kind and isinstance(member, bool | int | str | Mapping):
            facts[f"{owner}.{name} default"] = repr(dict(member) if isinstance(member, Mapping) else member)
    return facts


def signature(name, function):
    """A new parameter changes no fact, unless it is required or moves another."""
    facts, required = {}, []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts[f"{name} takes {parameter.kind.description} arguments"] = PRESENT
            continue
        facts[f"{name}({parameter.name})"] = PRESENT
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts[f"{name}({parameter.name}) position"] = place
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            facts[f"{name}({parameter.name}) default"] = repr(parameter.default)
    return facts | {f"{name} requires": required}
