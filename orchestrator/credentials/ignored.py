"""Whether the user keeps a file out of git."""

import fnmatch
from pathlib import Path, PurePosixPath


def is_git_ignored(file: Path, import_path: str) -> bool:
    """Return whether a `.gitignore` names this module, or a package that it is in.

    Git is not asked: the folder need not be a repository, and a rule that ignores the whole project, such as
    `scratch/` or `*`, says nothing about one of its files.

    Args:
        file: The module's file.
        import_path: The end of that path under which it is imported, such as `settings/local.py`.
    """
    file = file.absolute()
    places = [file, *file.parents][: len(PurePosixPath(import_path).parts)]
    for folder in file.parents:
        for rule in reversed(_rules_in(folder)):
            if any(_matches(rule.removeprefix("!"), place, folder) for place in places):
                return not rule.startswith("!")
        if (folder / ".git").exists():
            break
    return False


def _rules_in(folder: Path) -> list[str]:
    try:
        lines = (folder / ".gitignore").read_text("utf-8", "replace").splitlines()
    except OSError:
        return []
    rules = (line.strip() for line in lines if not line.startswith("#"))
    return [rule for rule in rules if rule.removesuffix(".py").strip("*/")]


def _matches(rule: str, place: Path, folder: Path) -> bool:
    if folder not in place.parents:
        return False
    pattern = rule.removeprefix("**/").removesuffix("/")
    if "/" not in pattern:
        return fnmatch.fnmatchcase(place.name, pattern)
    return fnmatch.fnmatchcase(place.relative_to(folder).as_posix(), pattern.removeprefix("/"))
