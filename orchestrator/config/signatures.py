"""The arguments of a class or function, read from its source without importing it.

`inspect.signature` would import TensorFlow, which takes 6 s and 800 MB, in order to refuse a misspelt key.
`prepare` and a sweep's driver check configs too, and otherwise never import it.
"""

import ast
import functools
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.user_code import (
    module_file,
    no_such_name,
    parsed,
    split_name,
    user_module,
    user_root,
)
from orchestrator.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Signature:
    annotations: dict[str, str]  # by argument; empty text where there is none
    takes_more: bool


def signature_of(target: str) -> Signature | None:
    """Return the target's signature, or None if its source does not tell. Refuse one that does not exist."""
    module, name = split_name(target)
    top = module.partition(".")[0]
    if _locate(top) is None and not _is_importable(top):
        nearby = [path.stem for path in user_root().glob("*.py")]
        missing = f"{target}: there is no module {top} in the working folder or the environment."
        raise UserError(f"{missing} {did_you_mean(top, nearby)}".strip())
    names = names_in(module)
    if names is not None and name not in names:
        raise no_such_name(module, name, names)
    return _follow(module, name, depth=0)


def names_in(module: str) -> list[str] | None:
    """Return the module's top-level names, or None if it may define more of them as it runs."""
    file = _locate(module)
    if file is None or (file.name == "__init__.py" and not module.startswith("keras.")):
        return None
    return _names_of(parsed(file))


@functools.lru_cache(maxsize=64)  # a sweep asks for each trial
def _names_of(module: ast.Module) -> list[str] | None:
    names = []
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.append(node.name)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.append(node.id)
    if "*" in names or "__getattr__" in names:
        return None
    return names


def _follow(module: str, name: str, depth: int) -> Signature | None:
    file = _locate(module)
    if file is None or depth > 5:
        return None
    for node in reversed(parsed(file).body):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            if node.decorator_list:
                return None
            return _arguments(node)
        if isinstance(node, ast.ClassDef) and node.name == name:
            return _constructor(module, node, depth)
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _follow(node.module, alias.name, depth + 1)
    return None


def _constructor(module: str, node: ast.ClassDef, depth: int) -> Signature | None:
    inherited = None
    if node.bases and isinstance(node.bases[0], ast.Name):
        inherited = _follow(module, node.bases[0].id, depth + 1)
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            own = _arguments(member)
            if own.takes_more and inherited:
                return Signature(inherited.annotations | own.annotations, inherited.takes_more)
            return own
    if node.decorator_list:
        return None
    return inherited


def _arguments(function: ast.FunctionDef) -> Signature:
    annotations = {}
    for argument in function.args.args + function.args.kwonlyargs:
        if argument.arg != "self":
            annotations[argument.arg] = ast.unparse(argument.annotation) if argument.annotation else ""
    return Signature(annotations, takes_more=function.args.kwarg is not None)


def _locate(module: str) -> Path | None:
    if not module.startswith("orchestrator.") and (own := user_module(module)):
        return own
    roots = (user_root(), Path(__file__).parents[2], *map(Path, sys.path))
    return next((file for root in roots if (file := module_file(root, module))), None)


def _is_importable(top_module: str) -> bool:
    if top_module in sys.modules or (user_root() / top_module).is_dir():
        return True
    return top_module.isidentifier() and importlib.util.find_spec(top_module) is not None
