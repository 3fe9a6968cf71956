"""The benchmarks by name, and the command that runs one.

A benchmark is a module with a docstring and `main(options)`, which may return an exit status. If it takes
arguments, it has `add_arguments(parser)` too.
"""

import argparse
import ast
import importlib
from pathlib import Path
from types import ModuleType

from benchmarks.processes import import_measured_package

BY_FOLDER = {
    "speed": [
        "fit",
        "run_speed",
        "start_up",
        "prepare_speed",
        "workers_speed",
        "sweep_speed",
        "sweep_start",
        "listing",
        "sampler",
    ],
    "scale": ["cliffs", "memory", "sweep_scale"],
    "crashes": ["crash_campaign", "workers_campaign", "sweep_soak", "slurm_jobs"],
    "quality": ["text_quality", "tables", "pretrained", "sweep_asha", "sweep_pbt"],
    "checks": ["same_bits", "plainness", "fuzz"],
}
FOLDERS = {name: folder for folder, names in BY_FOLDER.items() for name in names}
_PROGRAM = "python -m benchmarks"


def main(arguments: list[str]) -> int | None:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Run a benchmark on this checkout, or on the one that PYTHONPATH names.",
        epilog=_listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=FOLDERS, metavar="NAME", help="NAME --help shows its own arguments")
    name = parser.parse_args(arguments[:1] or ["--help"]).name
    import_measured_package()
    options = parser_of(name).parse_args(arguments[1:])
    return _module_of(name).main(options)


def parser_of(name: str) -> argparse.ArgumentParser:
    module = _module_of(name)
    parser = argparse.ArgumentParser(
        f"{_PROGRAM} {name}", description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return parser


def _module_of(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{FOLDERS[name]}.{name}")


def _listing() -> str:
    """List each benchmark with its docstring's first line. Importing them all would take seconds."""
    lines = []
    for folder, names in BY_FOLDER.items():
        lines.append(f"{folder}:")
        for name in names:
            source = Path(__file__).with_name(folder).joinpath(f"{name}.py").read_text("utf-8")
            summary = ast.get_docstring(ast.parse(source)).splitlines()[0]
            lines.append(f"  {name:<18}{summary}")
    return "\n".join(lines)
