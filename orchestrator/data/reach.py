"""What a user's function can reach, read from its source: libraries, and text that may be a path."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.config.user_code import parsed, user_module, user_modules

# These open files through Python, where it can be seen. Any other library may do so in native code.
_OPEN_IN_PYTHON = {"numpy", "PIL", "yaml", "tqdm", "pyarrow", *sys.stdlib_module_names} - {
    *("ctypes", "dbm", "shelve", "multiprocessing", "concurrent", "importlib"),
}
_ARROW_READERS = {
    *("parquet", "csv", "json", "feather", "orc", "dataset", "fs", "ipc", "flight"),
    *("memory_map", "OSFile", "input_stream"),
}


@dataclass(frozen=True)
class Reach:
    """`native` are the libraries that may read files unseen. `texts` are the strings in the code."""

    native: list[str]
    texts: list[str]


def reach_of(function: str) -> Reach:
    """Follows names through the user's modules, so that a model or a hook in the same file does not count."""
    modules = user_modules([function])
    if not modules:
        return Reach([function.partition(".")[0]], [])
    statements: dict[str, list[ast.AST]] = defaultdict(list)
    imported: dict[str, set[str]] = defaultdict(set)
    for tree in map(parsed, modules.values()):
        for statement in tree.body:
            for name in _bound_by(statement):
                statements[name].append(statement)
        for name, origin in _imports(tree):
            imported[name].add(origin)
    names, texts, origins = set[str](), set[str](), set[str]()
    pending = ["", "*", *function.split(".")]
    while pending:
        if (name := pending.pop()) in names:
            continue
        names.add(name)
        pending += [origin.rpartition(".")[2] for origin in imported[name]]
        for node in (node for statement in statements[name] for node in ast.walk(statement)):
            if isinstance(node, ast.Name):
                pending.append(node.id)
                origins |= imported[node.id]
            elif isinstance(node, ast.Attribute):
                pending.append(node.attr)
                if isinstance(node.value, ast.Name):
                    origins |= {f"{origin}.{node.attr}" for origin in imported[node.value.id]}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
    own = {"", *(relative.removesuffix(".py").partition("/")[0] for relative in modules)}
    libraries = {origin.partition(".")[0] for origin in origins | imported["*"] if _is_native(origin)}
    return Reach(sorted(name for name in libraries - own if not user_module(name)), sorted(texts))


def _is_native(origin: str) -> bool:
    top, *rest = origin.split(".")
    return top not in _OPEN_IN_PYTHON or (top == "pyarrow" and bool(_ARROW_READERS & set(rest[:1])))


def _bound_by(statement: ast.stmt) -> list[str]:
    """The empty name stands for statements that may affect anything."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        nodes = (node for target in statement.targets for node in ast.walk(target))
        return [node.id for node in nodes if isinstance(node, ast.Name)]
    return [] if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test) else [""]


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with the dotted name that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names)
