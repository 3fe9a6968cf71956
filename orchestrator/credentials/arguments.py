"""The secrets among a script's command-line arguments."""

import ast
import functools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.credentials.detection import aliases, may_name_a_secret, normal_name

_DECLARING_FUNCTIONS = ("add_argument", "add_option", "option", "argument")
_POSITIONAL = "positional"  # the name of a word that follows no flag


@dataclass(frozen=True)
class Argument:
    """One word of a command line. `prefix` is what stands before the value in it, as in `--key=value`."""

    name: str
    prefix: str
    value: str


def split_arguments(line: str) -> list[Argument]:
    """Split a command line that is quoted as for a shell, and name each word after its flag."""
    try:
        words = shlex.split(line)
    except ValueError:
        words = line.split()
    arguments = []
    flag = None
    for word in words:
        name, equals, value = word.partition("=")
        if equals and (word.startswith("--") or flag is None) and re.fullmatch(r"[\w.+-]+", name):
            arguments.append(Argument(_full_name(name), f"{name}=", value))
            flag = None
        elif _is_short_flag_with_value(word):
            arguments.append(Argument(word[1], word[:2], word[2:]))
            flag = None
        elif re.match(r"--?[A-Za-z]|--[^\W\d_]", word):
            arguments.append(Argument("", word, ""))
            flag = _full_name(word)
        else:
            arguments.append(Argument(flag or _POSITIONAL, "", word))
            flag = None
    return arguments


def map_values(line: str, change: Callable[[str, str], str]) -> str:
    """Return the command line with `change(name, value)` in place of each value."""
    arguments = split_arguments(line)
    changed = []
    for argument in arguments:
        if argument.value:
            argument = replace(argument, value=change(argument.name, argument.value))
        changed.append(argument)
    if changed == arguments:
        return line
    return " ".join(_quoted(argument.prefix + argument.value) for argument in changed)


def names_of(name: str) -> list[str]:
    """Return all names of the current script's argument, the longest first."""
    names = {normal_name(each) for each in (name, *aliases().get(name, ()))}
    return sorted(names - {_POSITIONAL}, key=lambda each: (-len(each), each))


@functools.lru_cache(maxsize=8)  # a sweep asks for each trial
def declared_aliases(trees: tuple[ast.Module, ...]) -> dict[str, Sequence[str]]:
    """Return the names of each declared argument, under each of those names.

    The variable that gives an argument its default counts as one of its names.
    """
    found: dict[str, Sequence[str]] = {}
    for call in _declarations(trees):
        flags = _texts(call.args)
        sources = [keyword.value for keyword in call.keywords if keyword.arg in ("dest", "envvar")]
        for keyword in call.keywords:
            if keyword.arg == "default" and _reads_environment(keyword):
                sources.append(keyword.value)
        names = [normal_name(text) for text in (*flags, *_texts(sources))]
        found |= dict.fromkeys(names, names)
        if flags and not flags[0].startswith("-") and may_name_a_secret(flags[0]):
            # Any bare word may be that one, so only its value can tell.
            found[_POSITIONAL] = ["token"]
    return found


def _quoted(word: str) -> str:
    """Quote a word for a shell, but leave `***` bare."""
    if re.fullmatch(r"[\w=*.-]+", word):
        return word
    return shlex.quote(word)


def _is_short_flag_with_value(word: str) -> bool:
    if not re.fullmatch(r"-[A-Za-z].+", word):
        return False
    return word[1] in aliases() and word[1:].replace("-", "_") not in aliases()


def _full_name(flag: str) -> str:
    """Return the declared name of a flag, which argparse lets the user abbreviate."""
    name = normal_name(flag.rpartition(".")[2])
    if name in aliases() or not flag.startswith("--"):
        return name
    return next((known for known in aliases() if known.startswith(name)), name)


def _declarations(trees: Iterable[ast.Module]) -> Iterator[ast.Call]:
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _DECLARING_FUNCTIONS:
                yield node


def _reads_environment(node: ast.AST) -> bool:
    return re.search(r"environ|getenv", ast.unparse(node)) is not None


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the texts among these expressions. Of `os.getenv("NAME", "other")` it is the first."""
    texts = []
    for node in nodes:
        constants = (each for each in ast.walk(node) if isinstance(each, ast.Constant))
        texts += [each.value for each in constants if isinstance(each.value, str)][:1]
    return texts
