"""Make the stored copies of the user's Python and YAML files, in which a call stands in for each secret.

No secret is written to disk. `lookups` finds each again when a copy runs. Stored code calls `secret` by this
module's name, so it must stay importable here.
"""

import ast
import functools
import io
import json
import os
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.credentials import detection
from orchestrator.credentials.detection import HIDDEN
from orchestrator.credentials.ignored import is_git_ignored
from orchestrator.credentials.literals import (
    LOOKUP,
    Literal,
    is_lookup,
    parse_python,
    python_literals,
    yaml_literals,
)
from orchestrator.credentials.lookups import FORMAT, RESOLVER, Lookup, digest_of, is_likely_a_secret
from orchestrator.credentials.lookups import secret as secret

_SHORTEST_PRIVATE_TEXT = 6
_PAIR_IN_A_COMMENT = re.compile(r"""([\w-]+)(['"]?\s*[:=]\s*['"]?)([^\s'"]+)""")

Masker = Callable[[str, str], str]  # from a name and a text to the text with `***` for each secret
Edit = tuple[int, int, str]  # a start, an end and a new text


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
        stored[relative], secrets = _stored_source(
            sources[relative], _relative_path(file), is_private, environment
        )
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
        fields = _lookup_arguments(literal, _relative_path(file), outline)
        call = f'"${{{RESOLVER}:x{json.dumps(fields).encode().hex()}}}"'
        start = literal.node.start_mark.index
        end = literal.node.end_mark.index
        anchor = re.match(r"(&\S+\s+)?", source[start:end])
        line_ends = re.search(r"\s*\Z", source[start:end])
        assert anchor and line_ends
        edits.append((start, end, anchor[0] + call + line_ends[0]))
    source = _apply_edits(source, edits)
    source = re.sub(r"(?m)(?<!\S)#.*$", lambda comment: _masked_comment(comment[0], masked), source)
    return source.encode("utf-8", "surrogateescape")


@functools.lru_cache(maxsize=256)
def hashed_source(stored: bytes) -> str:
    """Return a stored module without its comments, its layout, and the places where its secrets are."""
    # Unparsed rather than dumped: the nodes' fields differ between Python versions.
    return ast.unparse(_LookupsToOutlines().visit(parse_python(stored)))


class _LookupsToOutlines(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not is_lookup(node):
            return self.generic_visit(node)
        _, *fields = map(ast.literal_eval, node.args)
        return ast.Constant(Lookup(*fields).outline)


def _relative_path(file: Path) -> str:
    try:
        return Path(os.path.relpath(file)).as_posix()
    except ValueError:  # on another drive
        return file.as_posix()


def _is_imported(relative: str, sources: Mapping[str, bytes]) -> bool:
    """Return whether another module imports this one, as it would a module of settings but not a script."""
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
    tree = parse_python(content, path)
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
            outline = digest_of(literal.text)
            if is_likely_a_secret(literal.text):
                likely_secrets.append(literal.text)
        if outline != literal.text:
            calls[id(literal.node)] = f"{LOOKUP}{tuple(_lookup_arguments(literal, path, outline))!a}"
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    source = content.decode(encoding)
    edits = [*_edits_of_literals(source, tree, calls, masked), *_edits_of_comments(source, masked)]
    stored = _apply_edits(source, edits)
    if stored == source:
        return content, []
    return stored.encode(encoding), [*secrets, *likely_secrets]


def _is_wholly_secret(literal: Literal, masked: Masker, is_private: bool) -> bool:
    if is_private and literal.is_assigned and detection.looks_random(literal.text):
        return True
    return literal.text != HIDDEN and _outline(literal, masked) == HIDDEN


def _is_private_text(literal: Literal) -> bool:
    """Return whether to store a git-ignored setting as a digest: it may be a secret, or matter to the run."""
    is_long = len(literal.text) >= _SHORTEST_PRIVATE_TEXT
    return literal.is_assigned and is_long and not detection.is_placeholder(literal.text)


def _outline(literal: Literal, masked: Masker) -> str:
    """Return the literal's text with `***` in place of each secret."""
    if any(detection.is_named_secret(name, literal.text, with_aliases=False) for name in literal.names):
        return HIDDEN
    return masked("", literal.text)


def _lookup_arguments(literal: Literal, path: str, outline: str) -> list[Any]:
    variable = re.sub(r"\W+", "_", literal.label).upper()
    return [FORMAT, path, literal.label, outline, variable, type(literal.value).__name__]


def _edits_of_literals(
    source: str, tree: ast.Module, calls: Mapping[int, str], masked: Masker
) -> Iterator[Edit]:
    """Yield the edits that put the calls in. Each keeps the number of lines, for the sake of tracebacks."""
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


def _replacement(node: ast.AST, calls: Mapping[int, str], masked: Masker) -> str | None:
    match node:
        case ast.Expr(value=ast.Constant(value=str(docstring))):
            cleaned = masked("", docstring)
            if cleaned != docstring:
                return ascii(cleaned)
        case ast.JoinedStr() if any(id(inner) in calls for inner in ast.walk(node)):
            return _as_concatenation(node, calls)
    return calls.get(id(node))


def _as_concatenation(text: ast.JoinedStr, calls: Mapping[int, str]) -> str:
    """Rewrite an f-string as a sum, since before Python 3.12 its parts cannot be edited in place."""
    terms = []
    for part in text.values:
        if isinstance(part, ast.FormattedValue):
            terms.append(_as_format_call(part, calls))
        else:
            terms.append(calls.get(id(part)) or ast.unparse(part))
    return f"({' + '.join(terms)})"


def _as_format_call(part: ast.FormattedValue, calls: Mapping[int, str]) -> str:
    value = ast.unparse(_LiteralsToLookups(calls).visit(part.value))
    conversion = ""
    if part.conversion > 0:
        conversion = f"!{chr(part.conversion)}"
    specification = "''"
    if part.format_spec:
        specification = ast.unparse(part.format_spec)
    return f"'{{0{conversion}:{{1}}}}'.format(({value}), {specification})"


@dataclass
class _LiteralsToLookups(ast.NodeTransformer):
    calls: Mapping[int, str]

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if id(node) not in self.calls:
            return node
        return ast.parse(self.calls[id(node)], mode="eval").body


def _edits_of_comments(source: str, masked: Masker) -> Iterator[Edit]:
    lines = io.StringIO(source, newline="").readlines()
    for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
        if token.type != tokenize.COMMENT:
            continue
        cleaned = _masked_comment(token.string, masked)
        if cleaned != token.string:
            start = sum(map(len, lines[: token.start[0] - 1])) + token.start[1]
            yield start, start + len(token.string), cleaned


def _masked_comment(comment: str, masked: Masker) -> str:
    def masked_pair(pair: re.Match[str]) -> str:
        if pair[3].isalpha() or not detection.is_named_secret(pair[1], pair[3], with_aliases=False):
            return pair[0]
        return pair[1] + pair[2] + HIDDEN

    return _PAIR_IN_A_COMMENT.sub(masked_pair, masked("", comment))


def _apply_edits(source: str, edits: Iterable[Edit]) -> str:
    """Apply the edits. One that lies within another is dropped."""
    parts = []
    position = 0
    for start, end, text in sorted(edits):
        if start >= position:
            parts += [source[position:start], text]
            position = end
    return "".join(parts) + source[position:]
