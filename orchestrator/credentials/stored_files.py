"""Stored copies of the user's Python and YAML files, in which a call stands in for each secret.

The call names the file in the working folder and the secret's label in it. So a stored copy runs in any
process that can see that folder or has the secret in its environment, and no secret is written to disk.
"""

import ast
import functools
import hashlib
import io
import json
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.credentials import detection
from orchestrator.credentials.detection import HIDDEN
from orchestrator.credentials.ignored import is_git_ignored
from orchestrator.credentials.literals import LOOKUP, Literal, is_lookup, python_literals, yaml_literals
from orchestrator.errors import UserError
from orchestrator.files import refuse_newer_format

FORMAT = 1
RESOLVER = "orchestrator.secret"  # the name of `resolve_in_yaml` among OmegaConf's resolvers
_FIRST_FOLDER = Path.cwd()  # a script may leave it
_DIGEST = "sha256:"
_SHORTEST_PRIVATE_TEXT = 6
_PAIR_IN_A_COMMENT = re.compile(r"""([\w-]+)(['"]?\s*[:=]\s*['"]?)([^\s'"]+)""")

# By the folders that were searched, since the function that holds a call may run at each step.
_found: dict[tuple[tuple[Path, ...], "Lookup"], Any] = {}


@dataclass(frozen=True)
class Lookup:
    """Where to find a text that was left out of a stored file.

    Attributes:
        file: The path of the user's own file, from the working folder.
        label: The text's label in that file.
        outline: What the text must be like: itself with `***` for each secret, or else its digest.
        variable: The environment variable that may give it instead.
        kind: `str`, `bytes` or `int`.
    """

    file: str
    label: str
    outline: str
    variable: str
    kind: str = "str"


def secret(version: int, *fields: str) -> Any:
    """Return the text that a stored module lacks. Stored modules call this, with the fields of a `Lookup`.

    Raises:
        UserError: Neither the working folder nor the environment has it.
    """
    refuse_newer_format("This stored code", version, FORMAT)
    lookup = Lookup(*fields)
    key = (_working_folders(), lookup)
    if key not in _found:
        _found[key] = _find(lookup)
    return _found[key]


def resolve_in_yaml(encoded: str) -> Any:
    """Return the value that a stored config file lacks. Its lookup is in hex, which needs no quoting."""
    version, *fields = json.loads(bytes.fromhex(encoded.removeprefix("x")))
    refuse_newer_format("This stored config file", version, FORMAT)
    return _find(Lookup(*fields))


def require_secrets(folder: Path, given: Collection[str] = ()) -> None:
    """Look for all that the stored modules in a folder lack, but for the labels that are `given` otherwise.

    Raises:
        UserError: A secret is missing. The message names it.
    """
    _found.clear()
    for file in sorted(folder.rglob("*.py")):
        source = file.read_bytes()
        if LOOKUP.encode() not in source:
            continue
        for node in ast.walk(_parse(source)):
            if isinstance(node, ast.Call) and is_lookup(node):
                version, *fields = map(ast.literal_eval, node.args)
                if Lookup(*fields).label not in given:
                    secret(version, *fields)


def stored_modules(modules: Mapping[str, Path]) -> dict[str, bytes]:
    """Return each module's source without its secrets. One that has none stays as it is, byte for byte.

    Args:
        modules: The user's files, by the paths that they are imported under.
    """
    sources = {relative: file.read_bytes() for relative, file in modules.items()}
    environment = tuple(detection.environment_secrets())
    stored = {}
    for relative, file in modules.items():
        is_private = _is_imported(relative, sources) and is_git_ignored(file, relative)
        stored[relative], secrets = _stored_source(sources[relative], _path_of(file), is_private, environment)
        detection.remember(secrets)
    return stored


def stored_yaml(file: Path) -> bytes:
    """Return a config file without its secrets. One that has none stays as it is, byte for byte."""
    content = file.read_bytes()
    source = content.decode("utf-8", "surrogateescape")
    masked = detection.masker()
    edits = []
    for literal in yaml_literals(source):
        outline = _outline(literal, masked)
        if outline == literal.text:
            continue
        fields = _fields(literal, _path_of(file), outline)
        call = f'"${{{RESOLVER}:x{json.dumps(fields).encode().hex()}}}"'
        start, end = literal.node.start_mark.index, literal.node.end_mark.index
        anchor = re.match(r"(&\S+\s+)?", source[start:end])
        line_ends = re.search(r"\s*\Z", source[start:end])
        assert anchor and line_ends
        edits.append((start, end, anchor[0] + call + line_ends[0]))
    source = _edited(source, edits)
    source = re.sub(r"(?m)(?<!\S)#.*$", lambda comment: _masked_remark(comment[0], masked), source)
    return source.encode("utf-8", "surrogateescape")


@functools.lru_cache(maxsize=256)
def hashed_source(stored: bytes) -> str:
    """Return a stored module without its comments, its layout, and the places where its secrets are."""
    # Unparsed rather than dumped: the nodes' fields differ between Python versions.
    return ast.unparse(_Outlines().visit(_parse(stored)))


class _Outlines(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not is_lookup(node):
            return self.generic_visit(node)
        _, *fields = map(ast.literal_eval, node.args)
        return ast.Constant(Lookup(*fields).outline)


def _find(lookup: Lookup) -> Any:
    candidates = [*_texts_in_working_folder(lookup), os.environ.get(lookup.variable, "")]
    for text in candidates:
        if not detection.is_placeholder(text) and _fits(lookup.outline, text):
            if lookup.outline == HIDDEN or _is_likely_a_secret(text):
                detection.remember([text])
            return _typed(text, lookup.kind)
    what = "a secret, so it was not stored"
    if lookup.outline.startswith(_DIGEST):
        what = "not stored, because git ignores that file"
    raise UserError(
        f"{lookup.label} in {lookup.file} was {what}, and the working folder does not have it as it was.\n"
        f"Put it back in that file, or set the environment variable {lookup.variable}."
    )


def _fits(outline: str, text: str) -> bool:
    if outline.startswith(_DIGEST):
        return _digest(text) == outline
    return detection.could_have_been(outline, text)


def _typed(text: str, kind: str) -> Any:
    if kind == "bytes":
        return text.encode("latin-1")
    if kind == "int" and text.isdecimal():
        return int(text)
    return text


def _texts_in_working_folder(lookup: Lookup) -> Iterator[str]:
    for folder in _working_folders():
        try:
            source = (folder / lookup.file).read_bytes()
            if lookup.file.endswith(".yaml"):
                literals = yaml_literals(source.decode())
            else:
                literals = python_literals(_parse(source))
        except (OSError, SyntaxError, ValueError):
            continue
        yield from (literal.text for literal in literals if literal.label == lookup.label)


def _working_folders() -> tuple[Path, ...]:
    """A script's trial runs in a view of the working folder, which lies in that folder's workspace."""
    folders = []
    for start in (Path.cwd(), _FIRST_FOLDER):
        folders += [folder.parent for folder in start.parents if folder.name == ".orchestrator"]
        folders.append(start)
    return tuple(folders)


def _path_of(file: Path) -> str:
    try:
        return Path(os.path.relpath(file)).as_posix()
    except ValueError:  # on another drive
        return file.as_posix()


def _is_imported(relative: str, sources: Mapping[str, bytes]) -> bool:
    """Tells a module of settings from a script or a model's file that is merely not under version control."""
    name = Path(relative.removesuffix("/__init__.py")).stem.encode()
    statement = re.compile(rb"(?m)^\s*(?:import|from)\s.*\b" + re.escape(name) + rb"\b")
    return any(statement.search(source) for other, source in sources.items() if other != relative)


@functools.lru_cache(maxsize=256)
def _stored_source(
    content: bytes, path: str, is_private: bool, _environment: tuple[str, ...]
) -> tuple[bytes, list[str]]:
    """Return the source to store, and the secrets that it lacks.

    It is hashed, so it must not depend on the secrets that this process happens to have met.
    """
    tree = _parse(content, path)
    literals = python_literals(tree)
    by_name_and_form = detection.masker(with_remembered=False)
    secrets = [each.text for each in literals if _is_wholly_secret(each, by_name_and_form, is_private)]

    def masked(name: str, text: str) -> str:
        for known in filter(detection.is_distinctive, secrets):
            text = text.replace(known, HIDDEN)
        return by_name_and_form(name, text)

    calls = {}
    likely_secrets = []
    for literal in literals:
        outline = _outline(literal, masked)
        if is_private and outline == literal.text and _is_private_text(literal):
            outline = _digest(literal.text)
            if _is_likely_a_secret(literal.text):
                likely_secrets.append(literal.text)
        if outline != literal.text:
            calls[id(literal.node)] = f"{LOOKUP}{tuple(_fields(literal, path, outline))!a}"
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    source = content.decode(encoding)
    edits = [*_edits_of_literals(source, tree, calls, masked), *_edits_of_comments(source, masked)]
    stored = _edited(source, edits)
    if stored == source:
        return content, []
    return stored.encode(encoding), [*secrets, *likely_secrets]


def _is_wholly_secret(literal: Literal, masked: Callable[[str, str], str], is_private: bool) -> bool:
    if is_private and literal.is_assigned and detection.looks_random(literal.text):
        return True
    return literal.text != HIDDEN and _outline(literal, masked) == HIDDEN


def _is_likely_a_secret(text: str) -> bool:
    """Such a text from a git-ignored module is hidden wherever the program passes it."""
    return detection.looks_generated(text) and "/" not in text


def _is_private_text(literal: Literal) -> bool:
    """A setting that git ignores may be a secret or may matter to the run, so it is hidden and pinned."""
    is_long = len(literal.text) >= _SHORTEST_PRIVATE_TEXT
    return literal.is_assigned and is_long and not detection.is_placeholder(literal.text)


def _outline(literal: Literal, masked: Callable[[str, str], str]) -> str:
    if any(detection.is_named_secret(name, literal.text, with_aliases=False) for name in literal.names):
        return HIDDEN
    return masked("", literal.text)


def _digest(text: str) -> str:
    return _DIGEST + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:8]


def _fields(literal: Literal, path: str, outline: str) -> list[Any]:
    variable = re.sub(r"\W+", "_", literal.label).upper()
    return [FORMAT, path, literal.label, outline, variable, type(literal.value).__name__]


def _edits_of_literals(
    source: str, tree: ast.Module, calls: Mapping[int, str], masked: Callable[[str, str], str]
) -> Iterator[tuple[int, int, str]]:
    """Each edit keeps the number of lines, so that tracebacks and diagnoses point to the right ones."""
    lines = io.StringIO(source, newline="").readlines()

    def offset(line: int, column: int) -> int:
        return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())

    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        replacement = _replacement(node, calls, masked)
        if replacement is None:
            pending += ast.iter_child_nodes(node)
            continue
        if added_lines := node.end_lineno - node.lineno:
            replacement = "(" + replacement + "\n" * added_lines + ")"
        yield offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset), replacement


def _replacement(node: ast.AST, calls: Mapping[int, str], masked: Callable[[str, str], str]) -> str | None:
    match node:
        case ast.Expr(value=ast.Constant(value=str(docstring))):
            cleaned = masked("", docstring)
            return None if cleaned == docstring else ascii(cleaned)
        case ast.JoinedStr() if any(id(inner) in calls for inner in ast.walk(node)):
            return _as_a_sum(node, calls)
    return calls.get(id(node))


def _as_a_sum(text: ast.JoinedStr, calls: Mapping[int, str]) -> str:
    """Before Python 3.12 the parts of an f-string have no positions, and cannot hold every expression."""
    terms = []
    for part in text.values:
        if isinstance(part, ast.FormattedValue):
            value = ast.unparse(_Calls(calls).visit(part.value))
            conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
            specification = ast.unparse(part.format_spec) if part.format_spec else "''"
            terms.append(f"'{{0{conversion}:{{1}}}}'.format(({value}), {specification})")
        else:
            terms.append(calls.get(id(part)) or ast.unparse(part))
    return f"({' + '.join(terms)})"


class _Calls(ast.NodeTransformer):
    def __init__(self, calls: Mapping[int, str]) -> None:
        self._calls = calls

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if id(node) not in self._calls:
            return node
        return ast.parse(self._calls[id(node)], mode="eval").body


def _edits_of_comments(source: str, masked: Callable[[str, str], str]) -> Iterator[tuple[int, int, str]]:
    lines = io.StringIO(source, newline="").readlines()
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        if token.type != tokenize.COMMENT:
            continue
        cleaned = _masked_remark(token.string, masked)
        if cleaned != token.string:
            start = sum(map(len, lines[: token.start[0] - 1])) + token.start[1]
            yield start, start + len(token.string), cleaned


def _masked_remark(comment: str, masked: Callable[[str, str], str]) -> str:
    def masked_pair(pair: re.Match[str]) -> str:
        if pair[3].isalpha() or not detection.is_named_secret(pair[1], pair[3], with_aliases=False):
            return pair[0]
        return pair[1] + pair[2] + HIDDEN

    return _PAIR_IN_A_COMMENT.sub(masked_pair, masked("", comment))


def _edited(source: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Apply edits, each a start, an end and a new text. One that lies within another is dropped."""
    parts = []
    position = 0
    for start, end, text in sorted(edits):
        if start >= position:
            parts += [source[position:start], text]
            position = end
    return "".join(parts) + source[position:]


def _parse(source: bytes, path: str = "<stored>") -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gives them when it runs the file
        return ast.parse(source, path)
