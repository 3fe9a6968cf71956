"""What the source text says about a line: its function, and the loops around it."""

import ast
import linecache
from dataclasses import dataclass
from functools import lru_cache

from orchestrator.credentials.literals import parse_python
from orchestrator.redaction import redact
from orchestrator.runtime.stacks import GENERATED, Line, Role, Stack, is_users_file

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class SourceContext:
    """The code around a line.

    Attributes:
        loop_starts: The first lines of the loops around it within its function, outermost first.
        text: The line itself, without secrets.
        block_text: The innermost loop, or else the function.
    """

    function: str
    function_start: int
    loop_starts: tuple[int, ...]
    text: str
    block_text: str


def as_written(stack: Stack) -> Stack:
    """Replace the lines of AutoGraph's rewritten copies by those that they were made from."""
    return tuple(map(_original, stack))


@lru_cache(maxsize=4096)
def _original(line: Line | Role) -> Line | Role:
    if not isinstance(line, Line) or GENERATED not in line.file:
        return line
    from orchestrator.compat.tensorflow import autograph_origins

    origins = (Line(*origin) for origin in autograph_origins(*line))
    return next((origin for origin in origins if is_users_file(origin.file)), Role.FRAMEWORK)


@lru_cache(maxsize=64)
def _blocks(source: str) -> list[ast.stmt | ast.expr]:
    """Return the functions and loops of a file, each before those inside it."""
    try:
        tree = parse_python(source)
    except (SyntaxError, ValueError):  # the file was edited while it ran
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS + _LOOPS)]


@lru_cache(maxsize=4096)
def surroundings(line: Line) -> SourceContext:
    lines = linecache.getlines(line.file)
    text = block_text = linecache.getline(line.file, line.number)
    function = "<module>"
    function_start = 0
    loop_starts: list[int] = []
    for block in _blocks("".join(lines)):
        if not block.lineno <= line.number <= (block.end_lineno or 0):
            continue
        block_text = "".join(lines[block.lineno - 1 : block.end_lineno])
        if isinstance(block, _FUNCTIONS):
            function = block.name
            function_start = block.lineno
            loop_starts = []
        else:
            loop_starts.append(block.lineno)
    quoted = redact(text.strip())
    return SourceContext(function, function_start, tuple(loop_starts), quoted, block_text)
