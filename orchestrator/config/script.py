"""Settings under `script.`, and what a script's source says of its arguments, constants and modules."""

import ast
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.user_code import code_root, imported_names, parsed, snapshot_root, user_modules
from orchestrator.errors import UserError, did_you_mean

# All else in a config describes data, a model and its training, which a script does itself.
_KEYS_OF_A_SCRIPT = (
    *("name", "run_name", "notes", "seed", "resume", "trainer.jit", "trainer.fast_paths", "trainer.shards"),
    *("script", "checkpoint", "search", "tracking", "ray"),
    *("device.kind", "device.gpus", "device.threads", "device.select", "device.deterministic"),
    *("device.workers", "trainer.postmortem_seconds"),
)
FIT_CALL = "orchestrator.fit"  # the `script.path` of a run that is one call from Python
_SWITCHES = ("store_true", "store_false", "store_const", "count")
_READS_ARGUMENTS = {"argv", "argparse", "absl", "click", "typer", "fire", "tyro", "docopt", "simple_parsing"}


@dataclass
class ScriptSettings:
    path: str | None = None
    arguments: str = ""  # all that follows the script's name, quoted as for a shell
    args: dict[str, Any] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)


def applies_to_scripts(key: str) -> bool:
    return key == "device" or any(f"{key}.".startswith(f"{known}.") for known in _KEYS_OF_A_SCRIPT)


class Script:
    """A script's source under some settings. Within `code_root`, it is that snapshot's copy.

    Raises:
        UserError: There is no such file.
    """

    def __init__(self, settings: ScriptSettings) -> None:
        self._settings, self.path = settings, Path(settings.path or "")
        self.file = root / self.path.name if (root := snapshot_root()) else self.path
        if not self.file.is_file():
            raise UserError(f"There is no script at {self.path}.\nGive the path of a Python file.")

    def check(self) -> None:
        """Raises `UserError` for a name under `script.args` or `script.set` that the script lacks."""
        self.command_line()
        self.syntax_tree()

    def modules(self) -> dict[str, Path]:
        """The script, and the user's modules that it imports."""
        with code_root(self.file.resolve().parent):
            return {self.path.name: self.file.resolve(), **user_modules(imported_names(self.file, []))}

    def command_line(self) -> list[str]:
        """`sys.argv`. The values of `script.args` come last, so that they win."""
        added = [word for name, value in self._settings.args.items() for word in self._words(name, value)]
        return [os.fspath(self.path), *shlex.split(self._settings.arguments), *added]

    def syntax_tree(self) -> ast.Module:
        """With the values of `script.set` in place."""
        tree = ast.parse(self.file.read_bytes(), os.fspath(self.file))
        assignments = _assignments(tree)
        for name, value in self._settings.set.items():
            if name not in assignments:
                hint = did_you_mean(name, assignments)
                raise UserError(
                    f"script.set.{name}: {self.path} has no top-level {name} = ... {hint}".strip()
                )
            if len(lines := _lines_that_bind(tree, name)) > 1:
                raise UserError(
                    f"script.set.{name}: {self.path} assigns {name} in lines {', '.join(map(str, lines))}.\n"
                    "Give the value that should change a name of its own."
                )
            old = assignments[name]
            new = _expression(_like(old, value))
            for node in ast.walk(new):
                ast.copy_location(node, old)
            tree = _Replacement(old, new).visit(tree)
        return tree

    def constants(self) -> dict[str, Any]:
        """The top-level names that are given one plain value."""
        tree = self.syntax_tree()
        values = {name: _literal(node) for name, node in _assignments(tree).items() if name[0] != "_"}
        return {
            name: value[0]
            for name, value in values.items()
            if value and len(_lines_that_bind(tree, name)) == 1
        }

    def _words(self, name: str, value: Any) -> list[str]:
        options = self._options()
        spellings = (f"--{name}", f"--{name.replace('_', '-')}", f"--{name.replace('-', '_')}", f"-{name}")
        flag = next((spelling for spelling in spellings if spelling in options), None)
        if flag is None and (options or not self._mentions(name)):
            hint = did_you_mean(name, [option.lstrip("-") for option in options])
            fix = "To change a top-level constant, write script.set.NAME=VALUE."
            raise UserError(f"script.args.{name}: {self.path} takes no --{name}. {hint}".strip() + f"\n{fix}")
        flag = flag or f"--{name}"
        if (action := options.get(flag)) in (*_SWITCHES, "BooleanOptionalAction"):
            if not isinstance(value, bool):
                raise UserError(
                    f"script.args.{name}={value} is not possible: {flag} is a switch, so true or false."
                )
            return [flag] if value else [f"--no-{flag[2:]}"] * (action == "BooleanOptionalAction")
        if value is False and action == "bool":
            return [flag, ""]  # argparse's `type=bool` takes any other text as true
        if action == "DEFINE_bool":
            return [f"{flag}={value}"]
        values = [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None]
        # A value such as -1e-3 would be taken for a flag.
        return (
            [f"{flag}={values[0]}"]
            if len(values) == 1 and values[0][:1] == "-"
            else [flag, *values] * bool(values)
        )

    def _options(self) -> dict[str, str | None]:
        """The flags that are declared through argparse, click or absl, each with its action or type."""
        options: dict[str, str | None] = {}
        for call in (node for node in self._nodes() if isinstance(node, ast.Call)):
            function = ast.unparse(call.func).rpartition(".")[2]
            texts = [
                each.value
                for each in call.args
                if isinstance(each, ast.Constant) and isinstance(each.value, str)
            ]
            named = {
                word.arg: ast.unparse(word.value).strip("'").rpartition(".")[2] for word in call.keywords
            }
            if function.startswith("DEFINE_") and texts:
                options[f"--{texts[0]}"] = function.removesuffix("ean")
            elif function in ("add_argument", "add_option", "option"):
                action = (
                    "store_true" if named.get("is_flag") == "True" else named.get("action", named.get("type"))
                )
                options |= {text: action for text in texts if text.startswith("-")}
        return options

    def _mentions(self, name: str) -> bool:
        """For a script whose flags are made in another way, as from a function's parameters."""
        words = {
            value.lstrip("-").partition("=")[0].partition(".")[0].replace("-", "_")
            for node in self._nodes()
            for _, value in ast.iter_fields(node)
            if isinstance(value, str)
        }
        return name.replace("-", "_") in words and bool(words & _READS_ARGUMENTS)

    def _nodes(self) -> Iterator[ast.AST]:
        return (node for file in self.modules().values() for node in ast.walk(parsed(file)))


class _Replacement(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def _assignments(tree: ast.Module) -> dict[str, ast.expr]:
    """The values of `NAME = ...` at the top level, and under `if __name__ == "__main__":`."""
    found: dict[str, ast.expr] = {}
    statements = list(tree.body)
    for statement in statements:
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            statements += statement.body
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                pairs: Any = [(target, statement.value)]
                if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                    pairs = zip(target.elts, statement.value.elts, strict=False)
                found |= {name.id: value for name, value in pairs if isinstance(name, ast.Name)}
    return found


def _lines_that_bind(tree: ast.Module, name: str) -> list[int]:
    """In the module's own scope."""
    lines, nodes = [], list[ast.AST](tree.body)
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            lines.append(node.lineno)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            nodes += ast.iter_child_nodes(node)
    return sorted(lines)


def _literal(node: ast.expr) -> list[Any]:
    """The value in a list, which is empty for an expression that is not a literal."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return []
    return (
        [value] if isinstance(value, bool | int | float | str | None) else [ast.unparse(node)] * bool(value)
    )


def _like(old: ast.expr, value: Any) -> Any:
    """An override has no tuples, and cannot tell 1 from 1.0 or from "1". The value that it replaces can."""
    if isinstance(old, ast.Tuple) and isinstance(value, list):
        return tuple(value)
    kind: Any = type(old.value) if isinstance(old, ast.Constant) else None
    if (kind, type(value)) in ((float, int), (str, int), (str, float)) or (
        kind is int and isinstance(value, float) and value.is_integer()
    ):
        return kind(value)
    return None if value == "None" and kind is not str else value


def _expression(value: Any) -> ast.expr:
    is_container = isinstance(value, list | tuple | dict)
    return ast.parse(repr(value), mode="eval").body if is_container else ast.Constant(value)
