"""Settings under `script.`, and what a script's source says of its arguments, constants and modules."""

import ast
import contextlib
import functools
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.compat.parsers import Flag
from orchestrator.config.flags import flags_named, passing_of
from orchestrator.config.script_flags import UNKNOWN, SourceFlags
from orchestrator.config.spelling import is_literal, typed_entries, typed_items
from orchestrator.config.user_code import code_root, imported_names, parsed, snapshot_root, user_modules
from orchestrator.errors import UserError, did_you_mean

# All else in a config describes data, a model and its training, which a script does itself.
_KEYS_OF_A_SCRIPT = (
    *("name", "run_name", "notes", "seed", "resume", "trainer.jit", "trainer.fast_paths", "trainer.shards"),
    *("script", "checkpoint", "search", "tracking", "ray"),
    *("device.kind", "device.gpus", "device.threads", "device.select", "device.deterministic"),
    *("device.workers", "trainer.postmortem_seconds"),
    *("trainer.monitor", "trainer.direction", "trainer.max_minutes", "trainer.profile_steps"),
)
FIT_CALL = "orchestrator.fit"  # the `script.path` of a run that is one call from Python


@dataclass
class ScriptSettings:
    path: str | None = None
    arguments: str = ""  # all that follows the script's name, quoted as for a shell
    args: dict[str, Any] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)


def applies_to_scripts(key: str) -> bool:
    return key == "device" or any(f"{key}.".startswith(f"{known}.") for known in _KEYS_OF_A_SCRIPT)


def is_passed_to_script(key: str) -> bool:
    return f"{key}.".startswith(("script.args.", "script.set."))


class Script:
    """A script's source under some settings. Within `code_root`, it is that snapshot's copy.

    Raises:
        UserError: There is no such file.
    """

    def __init__(self, settings: ScriptSettings) -> None:
        self._settings = settings
        self.path = Path(settings.path or "")
        self.file = self.path
        if root := snapshot_root():
            self.file = root / self.path.name
        if not self.file.is_file():
            raise UserError(f"There is no script at {self.path}.\nGive the path of a Python file.")

    @property
    def is_python(self) -> bool:
        """Any other program is its workload's to read. It is neither stored nor part of the code's hash."""
        return self.path.suffix in ("", ".py", ".pyw")

    def check(self) -> None:
        """Raise `UserError` for a name under `script.args` or `script.set` that the script lacks."""
        if not self.is_python:
            if self._settings.args or self._settings.set:
                raise UserError(f"script.args and script.set need a Python script.\nEdit {self.path}.")
            return
        self.command_line()
        self.syntax_tree()

    def modules(self) -> dict[str, Path]:
        """Return the script, and the user's modules that it imports."""
        if not self.is_python:
            return {}
        with code_root(self.file.resolve().parent):
            return {self.path.name: self.file.resolve(), **user_modules(imported_names(self.file, []))}

    def command_line(self) -> list[str]:
        """Return `sys.argv`, until a parser shows where the values of `script.args` belong."""
        typed = shlex.split(self._settings.arguments)
        added = [word for name in self.arguments() for word in self.words(name)]
        end = typed.index("--") if "--" in typed else len(typed)
        return [os.fspath(self.path), *typed[:end], *added, *typed[end:]]

    def syntax_tree(self) -> ast.Module:
        """Parse the script, with the values of `script.set` in place."""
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
            new = _expression(_like(old, _read_brackets(name, old, value)))
            for node in ast.walk(new):
                ast.copy_location(node, old)
            tree = _Replacement(old, new).visit(tree)
        return tree

    def constants(self) -> dict[str, Any]:
        """Return the top-level names that are given one plain value, and all of `script.set`."""
        tree = self.syntax_tree()
        values = {name: _literal(node) for name, node in _assignments(tree).items() if name[0] != "_"}
        plain = {
            name: value[0]
            for name, value in values.items()
            if value and len(_lines_that_bind(tree, name)) == 1
        }
        return plain | {name: value for name, value in self._settings.set.items() if name not in plain}

    def arguments(self) -> dict[str, Any]:
        """Return the values of `script.args`. A flag such as `--model.units` keeps its dotted name."""
        arguments = {}
        pending = list(self._settings.args.items())
        for name, value in pending:
            if isinstance(value, dict) and value and not flags_named(name, self.flags.flags):
                pending += [(f"{name}.{key}", item) for key, item in value.items()]
            else:
                arguments[name] = value
        return arguments

    def words(self, name: str) -> list[str]:
        """Return the words for one of the `arguments`, as far as the source tells."""
        value = self.arguments()[name]
        flags = self.flags.flags
        if not flags_named(name, flags):
            if not self.flags.may_take(name):
                known = [spelling.lstrip("-") for flag in flags for spelling in flag.spellings]
                cause = f"script.args.{name}: {self.path} takes no --{name}. {did_you_mean(name, known)}"
                fix = "To change a top-level constant, write script.set.NAME=VALUE."
                raise UserError(f"{cause.strip()}\n{fix}")
            flags = [Flag((f"--{name}",), name, default=UNKNOWN, takes_several=isinstance(value, list))]
        has_null_default = all(flag.default is None for flag in flags_named(name, flags))
        if value is None and not self.flags.is_observable and not has_null_default:
            raise UserError(
                f"script.args.{name}=null is not possible: {self.path} may have another default.\n"
                "Leave the key out, or give the text that the script expects, such as None."
            )
        passing = passing_of(name, value, flags)
        assert passing
        return list(passing.words)

    def as_meant(self, key: str, value: Any, typed: str) -> Any:
        """Correct Hydra's reading of an override, such as 1.1 for `1.10`, by what the script takes there."""
        section, _, name = key.removeprefix("script.").partition(".")
        named = flags_named(name, self.flags.flags) if section == "args" else []
        if isinstance(value, dict) and not named and (section == "args" or not name):
            entries = typed_entries(typed)
            return {
                inner: self.as_meant(f"{key}.{inner}", item, entries.get(inner, ""))
                for inner, item in value.items()
            }
        if section == "args":
            return _argument_as_meant(value, typed, named)
        if section == "set":
            tree = parsed(self.file)
            return _constant_as_meant(value, typed, _assignments(tree).get(name), _is_marked_text(tree, name))
        return value

    @functools.cached_property
    def flags(self) -> SourceFlags:
        return SourceFlags(parsed(file) for file in self.modules().values())


def _argument_as_meant(value: Any, typed: str, flags: list[Flag]) -> Any:
    """Give a number to a flag that is known to take one, so that `1e-3` and `0.001` are the same run."""
    takers = [flag for flag in flags if flag.kind == "value"]
    if flags and not takers:
        return value
    takes_list = any(flag.takes_several or flag.repeats or flag.separator for flag in takers)
    if isinstance(value, list | dict) and takers and not takes_list and "${" not in typed:
        return typed
    if isinstance(value, list):
        return [_argument_as_meant(item, text, flags) for item, text in _with_texts(value, typed)]
    if not is_literal(typed) or typed == "null":
        return value
    types = {flag.value_type for flag in takers}
    if isinstance(value, bool):
        if types == {str} and not any(isinstance(flag.default, bool) for flag in takers):
            return typed
        return value
    if types & {int, float} and str not in types:
        return _number(value)
    return value if str(value) == typed else typed


def _constant_as_meant(value: Any, typed: str, old: ast.expr | None, is_marked_text: bool) -> Any:
    if isinstance(value, list):
        olds = _old_items(old, len(value))
        return [
            _constant_as_meant(item, text, old_item, is_marked_text)
            for (item, text), old_item in zip(_with_texts(value, typed), olds, strict=True)
        ]
    if not is_literal(typed) or value is None or isinstance(value, bool):
        return value
    if isinstance(old, ast.Constant) and isinstance(old.value, str):
        return value if str(value) == typed else typed  # `_like` makes text of the others
    if is_marked_text or _is_text(old):
        return typed
    if isinstance(old, ast.Constant) and type(old.value) in (int, float):
        return _number(value)
    return value


def _with_texts(items: list[Any], typed: str) -> list[tuple[Any, str]]:
    """Pair a list's items with their texts, which are empty if a function such as `sort` made the list."""
    texts = typed_items(typed[1:-1])
    if not typed.startswith("[") or len(texts) != len(items):
        texts = [""] * len(items)
    return list(zip(items, texts, strict=True))


def _number(value: Any) -> Any:
    """Read a number such as `007`, which Hydra leaves as text."""
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return value


def _old_items(old: ast.expr | None, count: int) -> list[ast.expr | None]:
    """Return, for each item of a new list, an old item that shows its type."""
    items: list[Any] = old.elts if isinstance(old, ast.List | ast.Tuple) else []
    if len(items) == count:
        return items
    if items and all(_is_text(item) == _is_text(items[0]) for item in items):
        return [items[0]] * count
    return [None] * count


def _is_text(node: ast.expr | None) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("os.getenv", "os.environ.get"):
        return len(node.args) == 1 or _is_text(node.args[-1])
    return isinstance(node, ast.JoinedStr)


def _is_marked_text(tree: ast.Module, name: str) -> bool:
    """Return whether an annotation such as `str | None` says that the constant is text."""
    for node in tree.body:
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == name:
            words = set(re.findall(r"\w+", ast.unparse(node.annotation)))
            return "str" in words and not words & {"int", "float"}
    return False


class _Replacement(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old = old
        self._new = new

    def visit(self, node: ast.AST) -> Any:
        if node is self._old:
            return self._new
        return self.generic_visit(node)


def _assignments(tree: ast.Module) -> dict[str, ast.expr]:
    """Return the values of `NAME = ...` at the top level, and under `if __name__ == "__main__":`."""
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
    """Return the lines that assign to the name in the module's own scope."""
    lines = []
    nodes: list[ast.AST] = list(tree.body)
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            lines.append(node.lineno)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            nodes += ast.iter_child_nodes(node)
    return sorted(lines)


def _literal(node: ast.expr) -> list[Any]:
    """Return the value in a list, which is empty for an expression that is not a literal."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return []
    if isinstance(value, bool | int | float | str | None):
        return [value]
    return [ast.unparse(node)] if value else []


def _read_brackets(name: str, old: ast.expr, value: Any) -> Any:
    """Read Python's `(3, 4)` or `{"a": 1}`, which Hydra leaves as text."""
    is_container = isinstance(old, ast.Tuple | ast.List | ast.Dict | ast.Set)
    if not (is_container and isinstance(value, str) and value.startswith(("(", "[", "{"))):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        raise UserError(f"script.set.{name}: cannot read {value}\nWrite a list as [3,4].") from None


def _like(old: ast.expr, value: Any) -> Any:
    """Give a value the type of the one that it replaces. An override has no tuples, and 1 may mean 1.0."""
    if isinstance(value, list):
        olds = _old_items(old, len(value))
        pairs = zip(value, olds, strict=True)
        items = [
            _like(old_item, item) if old_item and _is_text(old_item) else item for item, old_item in pairs
        ]
        return tuple(items) if isinstance(old, ast.Tuple) else items
    kind: Any = None
    if isinstance(old, ast.Constant):
        kind = type(old.value)
    if (kind, type(value)) in ((float, int), (str, int), (str, float)) or (
        kind is int and isinstance(value, float) and value.is_integer()
    ):
        return kind(value)
    if value == "None" and kind is not str:
        return None
    return value


def _expression(value: Any) -> ast.expr:
    if isinstance(value, list | tuple | dict | set):
        return ast.parse(repr(value), mode="eval").body
    return ast.Constant(value)
