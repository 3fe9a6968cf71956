"""What a script's source says of its flags.

This catches a misspelt name before anything starts. The parser itself has the last word, when it runs.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from orchestrator.compat.parsers import Flag, switch_pair, switches
from orchestrator.config.flags import long_spelling

_OBSERVED_LIBRARIES = {"argparse", "optparse", "absl", "click", "typer", "simple_parsing"}
_OTHER_LIBRARIES = {"fire", "tyro", "docopt", "jsonargparse"}
_TYPES: dict[str, type] = {
    **dict.fromkeys(("str", "string", "STRING"), str),
    **dict.fromkeys(("int", "integer", "INT", "IntRange"), int),
    **dict.fromkeys(("float", "FLOAT", "FloatRange"), float),
    **dict.fromkeys(("bool", "boolean", "BOOL"), bool),
}
UNKNOWN = object()  # a value that the source does not spell out


class SourceFlags:
    """The flags that some modules declare.

    Attributes:
        is_complete: Whether the source declares flags, and spells out the name of each.
    """

    def __init__(self, modules: Iterable[ast.Module]) -> None:
        nodes = [node for module in modules for node in ast.walk(module)]
        self._words = _words_in(nodes)
        self._imports = _imports_in(nodes)
        self._has_computed_names = False
        self.flags: list[Flag] = []
        for node in nodes:
            if isinstance(node, ast.Call):
                self.flags += self._declared_by(node)
            elif isinstance(node, ast.FunctionDef) and "typer" in self._imports:
                self.flags += _typer_flags(node)
        self._has_parser = bool(self.flags) or self._has_computed_names
        self.is_complete = bool(self.flags) and not self._has_computed_names
        if "fire" in self._imports:
            self.flags += _fire_flags(nodes)
        if not self._has_parser:
            self.flags += _looked_up_flags(nodes)

    @property
    def is_observable(self) -> bool:
        """Whether the script can only get an argument from a parser that is observed while it runs."""
        if self._imports & _OTHER_LIBRARIES:
            return False
        return self._has_parser or "argv" not in self._words

    def may_take(self, name: str) -> bool:
        """Return whether a flag that is not among `flags` may exist all the same."""
        if self._has_computed_names:
            return True
        reads_arguments = self._words & {"argv", *_OBSERVED_LIBRARIES, *_OTHER_LIBRARIES}
        is_mentioned = name.partition(".")[0].replace("-", "_") in self._words
        return not self.is_complete and is_mentioned and bool(reads_arguments)

    def _declared_by(self, call: ast.Call) -> list[Flag]:
        function = _last_name(call.func)
        is_absl = function.startswith("DEFINE_")
        is_click = function == "option" and bool(self._imports & {"click", "rich_click", "cloup"})
        if not (is_absl or is_click or function in ("add_argument", "add_option")):
            return []
        named = {word.arg: word.value for word in call.keywords}
        name_nodes = call.args
        if is_absl:
            name_nodes = call.args[:1] or [node for key, node in named.items() if key == "name"]
        names = list(map(_constant, name_nodes))
        if not all(isinstance(name, str) for name in names):
            self._has_computed_names = True
            return []
        if is_absl:
            return [_absl_flag(name, function.removeprefix("DEFINE_")) for name in names]
        if not any(name.startswith("-") for name in names):
            return []
        if is_click:
            return _click_flags(names, named)
        return _argparse_flags(names, named)


def _argparse_flags(spellings: list[str], named: dict[Any, ast.expr]) -> list[Flag]:
    default = _constant(named.get("default"))
    flag = Flag(tuple(spellings), _dest(spellings, _constant(named.get("dest"))), default=default)
    action = _last_name(named.get("action")) or "store"
    constants = {"store_true": True, "store_false": False, "store_const": _constant(named.get("const"))}
    if action in constants:
        return [replace(flag, kind="switch", const=constants[action])]
    if action == "count":
        return [replace(flag, kind="count")]
    if action == "BooleanOptionalAction":
        negations = [f"--no-{spelling[2:]}" for spelling in spellings if spelling.startswith("--")]
        return switch_pair(replace(flag, spellings=(*spellings, *negations)))
    if action not in ("store", "append", "extend") or None in named:  # None stands for **options
        return [replace(flag, is_custom=True, takes_several=True)]
    value_type = _TYPES.get(_last_name(named.get("type")) or "str")
    nargs = _constant(named.get("nargs"))
    flag = replace(
        flag,
        value_type=value_type,
        takes_several="nargs" in named and nargs != "?",
        repeats=action == "append",
        false_word="" if value_type is bool else "False",
    )
    if nargs == "?":
        return [flag, replace(flag, kind="switch", const=constants["store_const"])]
    return [flag]


def _click_flags(names: list[str], named: dict[Any, ast.expr]) -> list[Flag]:
    on, off = _sides(names)
    identifier = next((name for name in names if name.isidentifier()), None)
    flag = Flag(tuple(on), _dest(on, identifier))
    default = _constant(named.get("default"))
    if off:
        return switches(flag, on, off)
    if _constant(named.get("count")) is True:
        return [replace(flag, kind="count")]
    if "flag_value" in named and _constant(named.get("is_flag")) is not False:
        return [replace(flag, kind="switch", const=_constant(named["flag_value"]))]
    if _constant(named.get("is_flag")) is True:
        return [replace(flag, kind="switch", const=default is not True)]
    type_name = _last_name(named.get("type"))
    if type_name == "Choice" or not (type_name or "default" in named):
        type_name = "str"
    value_type = _TYPES.get(type_name or type(default).__name__)
    takes_several = "nargs" in named or isinstance(named.get("type"), ast.Tuple) or type_name == "Tuple"
    return [replace(flag, value_type=value_type, takes_several=takes_several, repeats="multiple" in named)]


def _absl_flag(name: str, kind: str) -> Flag:
    value_type = _TYPES.get(kind.removeprefix("multi_").replace("enum", "str"))
    return Flag(
        (f"--{name}",),
        name,
        value_type=value_type,
        repeats=kind.startswith("multi"),
        separator={"list": ",", "spaceseplist": " "}.get(kind),
        needs_equals=value_type is bool,
    )


def _typer_flags(function: ast.FunctionDef) -> list[Flag]:
    flags = []
    for parameter, default in _parameters(function):
        parts = [node for part in (parameter.annotation, default) if part for node in ast.walk(part)]
        calls = [node for node in parts if isinstance(node, ast.Call) and _last_name(node) == "Option"]
        texts = [_constant(node) for call in calls for node in call.args]
        on, off = _sides([text for text in texts if isinstance(text, str)])
        names = {_last_name(node).lower() for node in parts if isinstance(node, ast.Name | ast.Attribute)}
        usual = parameter.arg.replace("_", "-")
        flag = Flag(
            tuple(on or [f"--{usual}"]),
            parameter.arg,
            value_type=_parameter_type(parameter, default),
            takes_several="tuple" in names,
            repeats="list" in names,
        )
        if flag.value_type is not bool:
            flags.append(flag)
        elif on or off:
            flags += switches(flag, on, off)
        else:
            flags += switches(flag, flag.spellings, [f"--no-{usual}"])
    return flags


def _fire_flags(nodes: list[ast.AST]) -> list[Flag]:
    return [
        Flag(
            (f"--{parameter.arg}",),
            parameter.arg,
            default=_constant(default),
            value_type=_parameter_type(parameter, default),
        )
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        for parameter, default in _parameters(node)
    ]


def _looked_up_flags(nodes: list[ast.AST]) -> list[Flag]:
    """Return the flags of tests such as `"--quick" in sys.argv`, for which false means leaving them out."""
    with_value = [
        _constant(node.args[0])
        for node in nodes
        if isinstance(node, ast.Call) and _last_name(node) == "index" and node.args
    ]
    flags = []
    for node in nodes:
        if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], ast.In | ast.NotIn):
            continue
        spelling = _constant(node.left)
        if (
            isinstance(spelling, str)
            and re.fullmatch(r"--?\w[\w-]*", spelling)
            and spelling not in with_value
        ):
            flag = Flag((spelling,), _dest([spelling], None), default=False, value_type=str)
            flags += [flag, replace(flag, kind="switch", const=True)]
    return flags


def _parameters(function: ast.FunctionDef) -> list[tuple[ast.arg, ast.expr | None]]:
    """Return each parameter with its default."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    missing = [None] * (len(positional) - len(signature.defaults))
    defaults = [*missing, *signature.defaults, *signature.kw_defaults]
    return list(zip([*positional, *signature.kwonlyargs], defaults, strict=True))


def _parameter_type(parameter: ast.arg, default: ast.expr | None) -> type | None:
    if parameter.annotation is None:
        return _TYPES.get(type(_constant(default)).__name__)
    names = [node.id for node in ast.walk(parameter.annotation) if isinstance(node, ast.Name)]
    types = {_TYPES[name] for name in names if name in _TYPES}
    if len(types) == 1:
        return types.pop()
    return None


def _sides(names: list[str]) -> tuple[list[str], list[str]]:
    """Split click's declarations, such as `--augment/--no-augment`, into the spellings for on and off."""
    pairs = [name.partition("/") for name in names]
    on = [first.strip() for first, _, _ in pairs if first.strip().startswith("-")]
    off = [second.strip() for _, _, second in pairs if second.strip().startswith("-")]
    return on, off


def _dest(spellings: list[str], given: Any) -> str:
    if isinstance(given, str):
        return given
    return long_spelling(spellings).lstrip("-").replace("-", "_")


def _constant(node: ast.expr | None) -> Any:
    if node is None:
        return None
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return UNKNOWN


def _last_name(node: ast.expr | None) -> str:
    """Return `b` for any of `a.b`, `a.b(...)` and `"b"`."""
    match node:
        case None:
            return ""
        case ast.Call():
            return _last_name(node.func)
        case ast.Attribute():
            return node.attr
        case ast.Constant(value=str() as text):
            return text
    return ast.unparse(node)


def _words_in(nodes: list[ast.AST]) -> set[str]:
    texts = [value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)]
    return {text.lstrip("-").partition("=")[0].partition(".")[0].replace("-", "_") for text in texts}


def _imports_in(nodes: list[ast.AST]) -> set[str]:
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules}
