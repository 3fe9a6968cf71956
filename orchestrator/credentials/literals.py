"""The texts in a Python or YAML file, each with a label that finds it again after the file is edited."""

import ast
import collections
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from orchestrator.credentials.detection import is_login, mask_by_form, may_name_a_secret

# The function that a stored file calls in place of a secret. Stored files depend on this text.
LOOKUP = "__import__('orchestrator.credentials.stored_files').credentials.stored_files.secret"
_LOOKUPS_BY_NAME = ("get", "getenv", "setdefault", "putenv")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Literal:
    """A text in a file.

    Attributes:
        node: Its node in the syntax tree of Python or of YAML.
        value: What the file means by it.
        names: What it is held under. Others follow the first if its variable is passed on under them.
        label: Such as `API_KEY`, `notify.token`, or `login 2 of 3` where several would have one label.
        is_assigned: Whether it is given to a variable outside any function.
    """

    node: Any
    value: str | bytes | int
    names: tuple[str, ...]
    label: str
    is_assigned: bool = False

    @property
    def text(self) -> str:
        if isinstance(self.value, bytes):
            return self.value.decode("latin-1")
        return str(self.value)


def python_literals(tree: ast.Module) -> list[Literal]:
    """Return the texts in a module, without its docstrings."""
    uses = _uses_of_variables(tree)
    passwords = _passwords_of_logins(tree, uses)
    for variable in passwords:
        if isinstance(variable, ast.Name):
            uses[variable.id].append("password")
    literals = []
    for node, name, scope, is_assigned in _held(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            label = ".".join(filter(None, [*scope, name])) or "text"
            names = (name, *uses.get(name, ()))
            if node in passwords:
                names += ("password",)
            literals.append(Literal(node, node.value, names, label, is_assigned))
    return _numbered(literals)


def yaml_literals(source: str) -> list[Literal]:
    """Return the texts and whole numbers in a YAML file. One that does not parse has none."""
    try:
        documents = list(yaml.compose_all(source, yaml.SafeLoader))
    except yaml.YAMLError:
        return []
    seen: set[int] = set()
    return _numbered([literal for document in documents for literal in _scalars(document, (), seen)])


def parse_python(source: bytes | str, path: str = "<stored>") -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gives them when it runs the file
        return ast.parse(source, path)


def is_lookup(node: ast.AST) -> bool:
    """Return whether this expression stands in for a secret."""
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", None) != "secret":
        return False
    return ast.unparse(node.func) == LOOKUP


def _held(tree: ast.Module) -> Iterator[tuple[ast.AST, str, tuple[str, ...], bool]]:
    """Yield each constant and variable, with the name that holds it, its scope, and if it is assigned."""
    pending: list[tuple[ast.AST, str, tuple[str, ...], bool, bool]] = [(tree, "", (), False, False)]
    while pending:
        node, name, scope, is_assigned, in_function = pending.pop()
        if isinstance(node, ast.Constant | ast.Name):
            yield node, name, scope, is_assigned
            continue
        if isinstance(node, _SCOPES):
            scope = (*scope, node.name)
            in_function = in_function or not isinstance(node, ast.ClassDef)
        if isinstance(node, ast.stmt):
            is_assigned = isinstance(node, ast.Assign | ast.AnnAssign) and not in_function
        children = reversed(list(_named_children(node, name)))
        pending += [(child, inner, scope, is_assigned, in_function) for child, inner in children]


def _named_children(node: ast.AST, name: str) -> Iterator[tuple[ast.AST, str]]:
    """Yield the children of a node that is held under `name`, each with the name that it is held under."""
    if is_lookup(node) or isinstance(node, ast.pattern):  # a pattern can hold no call
        return
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    names = _names_given_by(node, name)
    for child in ast.iter_child_nodes(node):
        yield child, names.get(id(child), "")


def _names_given_by(node: ast.AST, name: str) -> dict[int, str]:
    """Return the names that a node gives to its children, by their ids."""
    match node:
        case ast.Assign(targets=[ast.Tuple() as target], value=ast.Tuple() as value):
            return {id(value): ",".join(map(_name_of, target.elts))}
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value):
            return {id(value): _name_of(target)}
        case ast.Tuple(elts=items) if "," in name:
            return dict(zip(map(id, items), name.split(","), strict=False))
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.BoolOp(values=items):
            return dict.fromkeys(map(id, items), name)
        case ast.Starred(value=value):
            return {id(value): name}
        case ast.IfExp(body=body, orelse=other):
            return {id(body): name, id(other): name}
        case ast.keyword(arg=argument, value=value):
            return {id(value): name or argument or ""}
        case ast.Dict(keys=keys, values=values):
            return {id(value): _name_of(key) for key, value in zip(keys, values, strict=True)}
        case ast.arguments():
            last_first = reversed([*node.posonlyargs, *node.args])
            pairs = zip(last_first, reversed(node.defaults), strict=False)
            by_keyword = zip(node.kwonlyargs, node.kw_defaults, strict=True)
            return {id(default): argument.arg for argument, default in (*pairs, *by_keyword)}
        case ast.Call():
            return _names_given_by_call(node, name)
        case ast.BinOp() | ast.Attribute():
            return _names_of_parts(ast.iter_child_nodes(node), name)
    return {}


def _names_given_by_call(call: ast.Call, name: str) -> dict[int, str]:
    function = _name_of(call.func)
    texts = [
        each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    if function in _LOOKUPS_BY_NAME or function.startswith("DEFINE_"):
        key = next(iter(texts), "")
        if may_name_a_secret(key) or not name:
            name = key
        return {id(fallback): name for fallback in call.args[1:2]}
    if function in ("add_argument", "add_option", "option") and texts:
        flag = max(texts, key=len).lstrip("-")
        return {id(word): flag for word in call.keywords if word.arg == "default"}
    if function.lower().endswith(("login", "auth")):
        return dict.fromkeys(map(id, call.args), "login")
    return _names_of_parts([call.func, *call.args], name)


def _names_of_parts(parts: Iterable[ast.AST], name: str) -> dict[int, str]:
    """Name the operands of a secret as keys: each may be a prompt or a path, so it must look generated."""
    if not may_name_a_secret(name):
        return {}
    return dict.fromkeys(map(id, parts), f"{name.removesuffix('.key')}.key")


def _name_of(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        # A label is stored, so a dict's key that is itself a secret gives none.
        case ast.Constant(value=str(name)) if mask_by_form(name) == name:
            return name
        case ast.Subscript(slice=ast.Constant() as key):
            return _name_of(key)
    return ""


def _uses_of_variables(tree: ast.Module) -> dict[str, list[str]]:
    """Return the names that each variable is passed under, as `api_key` in `connect(api_key=OPENAI)`."""
    uses = collections.defaultdict(list)
    for node, name, _, _ in _held(tree):
        if isinstance(node, ast.Name) and may_name_a_secret(name):
            uses[node.id].append(name)
    return uses


def _passwords_of_logins(tree: ast.Module, uses: dict[str, list[str]]) -> set[ast.AST]:
    """Return the second of each pair such as `LOGIN = (user, password)` or `server.login(user, password)`."""
    passwords: set[ast.AST] = set()
    pending: list[tuple[ast.AST, str]] = [(tree, "")]
    while pending:
        node, name = pending.pop()
        pending += _named_children(node, name)
        match node:
            case ast.Call(func=function, args=[user, password]):
                names = [_name_of(function)]
            case ast.Tuple(elts=[user, password]) | ast.List(elts=[user, password]) if "," not in name:
                names = [name, *uses.get(name, ())]
            case _:
                continue
        if any(is_login(each, _constant(user), _constant(password)) for each in names):
            passwords.add(password)
    return passwords


def _constant(node: ast.AST) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    return None


def _scalars(node: yaml.Node, path: tuple[str, ...], seen: set[int]) -> Iterator[Literal]:
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _scalars(value, (*path, str(key.value)), seen)
    elif isinstance(node, yaml.SequenceNode):
        name = "".join(path[-1:])
        holds_a_login = len(node.value) == 2 and is_login(name, *(item.value for item in node.value))
        for item in node.value:
            for literal in _scalars(item, path, seen):
                if holds_a_login and literal.node is node.value[1]:
                    yield dataclasses.replace(literal, names=(name, "password"))
                else:
                    yield literal
    elif node.tag.endswith(":str"):
        yield Literal(node, node.value, path[-1:], ".".join(path))
    elif node.tag.endswith(":int") and len(node.value) >= 4:
        yield Literal(node, yaml.safe_load(node.value), path[-1:], ".".join(path))


def _numbered(literals: list[Literal]) -> list[Literal]:
    """Number the literals that share a label, with their count, so that a later one is taken for none."""
    totals = collections.Counter(literal.label for literal in literals)
    counts: collections.Counter[str] = collections.Counter()
    numbered = []
    for literal in literals:
        counts[literal.label] += 1
        label = literal.label
        if totals[label] > 1:
            label = f"{label} {counts[label]} of {totals[label]}"
        numbered.append(dataclasses.replace(literal, label=label))
    return numbered
