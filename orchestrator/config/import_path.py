"""The user's modules outside the working folder: on PYTHONPATH, or in an editable install."""

import functools
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

# Libraries, also when they run from a checkout. `__main__` is whatever started the process.
_NEVER_THE_USERS = {"__main__", "keras", "tensorflow", *sys.stdlib_module_names}


def module_outside(module: str, import_path: Sequence[str]) -> Path | None:
    """The source of a module, found without importing it. None if it is absent or an installed package's."""
    top, *rest = module.split(".")
    if top in _NEVER_THE_USERS:
        return None
    for home in _homes(top, import_path):
        if home.suffix == ".py":
            candidates = [] if rest else [home]
        else:
            stem = home.joinpath(*rest)
            candidates = [stem / "__init__.py", Path(f"{stem}.py")]
        if file := next((file for file in candidates if file.is_file()), None):
            return None if _holds_installed_packages(home.parent) else file
    return None


def _homes(top: str, import_path: Sequence[str]) -> list[Path]:
    """The file of a top-level module, or the folders of a package."""
    folders = []
    for entry in import_path:
        stem = Path(entry, top).absolute()
        if (stem / "__init__.py").is_file():
            return [stem]
        if (file := Path(f"{stem}.py")).is_file():
            return [file]
        if stem.is_dir():
            folders.append(stem)
    # An editable install may add a finder, which comes after the path, instead of a folder.
    for finder in sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]:
        if spec := hasattr(finder, "find_spec") and finder.find_spec(top, None):
            places = spec.submodule_search_locations or filter(None, [spec.origin])
            return [*folders, *map(Path, places)]
    return folders


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    """The marks of an installer count too, as after `pip install --target`."""
    return (
        bool({"site-packages", "dist-packages"} & set(folder.parts))
        or folder.is_relative_to(sysconfig.get_path("stdlib"))
        or any(folder.glob("*.dist-info/RECORD"))
    )
