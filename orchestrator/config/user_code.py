"""The user's own modules: finding and importing them, and telling when they change."""

import ast
import contextlib
import functools
import hashlib
import importlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from orchestrator.credentials.stored_files import hashed_source, stored_modules
from orchestrator.errors import UserError, did_you_mean

_snapshots: list[Path] = []
# Each imported user's module, with its file and the source that it was imported from.
_imported: dict[str, tuple[Path, bytes]] = {}
# Names of the imported modules that lie outside `user_root()`.
_outside: set[str] = set()
# Roots that are on `sys.path` only because they were put there here.
_added_roots: set[str] = set()
# Libraries, also when they run from a checkout. `__main__` is whatever started the process.
_NEVER_THE_USERS = {"__main__", "keras", "tensorflow", *sys.stdlib_module_names}


def snapshot_root() -> Path | None:
    if _snapshots:
        return _snapshots[-1]
    return None


def user_root() -> Path:
    return snapshot_root() or Path.cwd()


@contextlib.contextmanager
def code_root(folder: Path) -> Iterator[None]:
    """Take the user's modules from a snapshot instead of the working folder."""
    _snapshots.append(folder.resolve())
    try:
        yield
    finally:
        _snapshots.pop()


def import_object(dotted_name: str) -> Any:
    """Import `module.Name`, looking in the user's folder first. Errors in the module keep their traceback."""
    module_name, name = split_name(dotted_name)
    sources = {
        _module_name(relative): (file, file.read_bytes())
        for relative, file in user_modules([dotted_name]).items()
    }
    if sources:
        _prepare_import(sources)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        if error.name == module_name and "." in module_name:
            module = import_object(module_name)  # an attribute, as in tensorflow.keras.losses.Huber
        else:
            raise UserError(
                f"{dotted_name}: there is no module {error.name} in the working folder or the environment."
            ) from None
    if not hasattr(module, name):
        raise no_such_name(module_name, name, dir(module))
    return getattr(module, name)


def split_name(dotted_name: str) -> tuple[str, str]:
    """Split `module.Name` into its module and its name."""
    module, _, name = dotted_name.rpartition(".")
    if not module:
        raise UserError(f"{dotted_name} names no module. Write module.Name, as in mine.{name}.")
    return module, name


def no_such_name(module: str, name: str, names: Iterable[str]) -> UserError:
    public = [known for known in names if not known.startswith("_")]
    return UserError(f"{module}.{name}: {module} has no {name}. {did_you_mean(name, public)}")


def _prepare_import(sources: dict[str, tuple[Path, bytes]]) -> None:
    """Make the next import load these sources, even if modules of the same names were loaded before."""
    root = str(user_root())
    if root not in sys.path:
        _added_roots.add(root)
    # An earlier snapshot would hide the modules that it was copied from.
    sys.path[:] = [root, *(entry for entry in sys.path if entry != root and entry not in _added_roots)]
    _added_roots.intersection_update([root])
    changed = {name for name, source in sources.items() if _imported.get(name, source) != source}
    if changed:
        _forget([name for name in _imported if name not in _outside or changed & _outside])
    _imported.update(sources)
    _outside.difference_update(sources)
    _outside.update(name for name, (file, _) in sources.items() if file != module_file(user_root(), name))
    importlib.invalidate_caches()


def forget_modules(dotted_names: Iterable[str]) -> None:
    """Make the next import of these names run the user's modules again."""
    _forget([name for name in map(_module_name, user_modules(dotted_names)) if name in _imported])


def _forget(names: Iterable[str]) -> None:
    for name in names:
        file, _ = _imported.pop(name)
        sys.modules.pop(name, None)
        sys.modules.pop(name.partition(".")[0], None)
        # Bytecode is matched by size and whole seconds, which a quick edit leaves the same.
        for bytecode in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            with contextlib.suppress(OSError):
                bytecode.unlink()


def user_modules(dotted_names: Iterable[str]) -> dict[str, Path]:
    """Return the user's files that these names bring in, directly or by imports, and no installed ones.

    Each goes by the path that it is imported under, such as `pkg/net.py`, wherever it lies.
    """
    found: dict[str, Path] = {}
    pending = list(dotted_names)
    tried = set[str]()
    while pending:
        parts = pending.pop().split(".")
        if parts[0] == "orchestrator" or not all(map(str.isidentifier, parts)):
            continue
        for module in {".".join(parts[: length + 1]) for length in range(len(parts))} - tried:
            tried.add(module)
            if file := user_module(module):
                relative = module.replace(".", "/")
                if file.name == "__init__.py" and not module.endswith(".__init__"):
                    relative += "/__init__"
                relative += ".py"
                found[relative] = file
                pending.extend(imported_names(file, package=relative.split("/")[:-1]))
    return dict(sorted(found.items()))


def user_module(module: str) -> Path | None:
    """Return the file of a module of the user's: in the root, or else where Python would import it from."""
    root = user_root()
    if (file := module_file(root, module)) or module_file(root, module.partition(".")[0]):
        return file
    return _module_outside(module, [entry for entry in sys.path if entry not in _added_roots])


def code_hash(modules: Mapping[str, Path]) -> str:
    """Return a hash of the syntax trees, so that comments, layout and renewed secrets change nothing."""
    digest = hashlib.sha256()
    for relative, source in sorted(stored_modules(modules).items()):
        digest.update(f"{relative}\0{hashed_source(source)}\0".encode())
    return digest.hexdigest()


def module_file(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)


def parsed(file: Path) -> ast.Module:
    return _parse(file.read_bytes(), str(file))


@functools.lru_cache(maxsize=256)
def _parse(source: bytes, filename: str) -> ast.Module:
    return ast.parse(source, filename)


def imported_names(file: Path, package: list[str]) -> Iterator[str]:
    for node in ast.walk(parsed(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = []
            if node.level:
                prefix = package[: len(package) - node.level + 1]
            if node.module:
                prefix.append(node.module)
            yield from (".".join([*prefix, alias.name.replace("*", "_")]) for alias in node.names)


def _module_name(relative: str) -> str:
    return relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _module_outside(module: str, import_path: Sequence[str]) -> Path | None:
    """Find a module's source without importing it. Return None if it is absent or an installed package's."""
    top, *rest = module.split(".")
    if top in _NEVER_THE_USERS:
        return None
    for home in _homes(top, import_path):
        file = None
        if home.suffix != ".py":
            file = module_file(home, ".".join(rest))
        elif not rest and home.is_file():
            file = home
        if file:
            if _holds_installed_packages(home.parent):
                return None
            return file
    return None


def _homes(top: str, import_path: Sequence[str]) -> list[Path]:
    """Return the file of a top-level module, or the folders of a package."""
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
    """Return whether packages are installed in the folder, also by `pip install --target`."""
    return (
        bool({"site-packages", "dist-packages"} & set(folder.parts))
        or folder.is_relative_to(sysconfig.get_path("stdlib"))
        or any(folder.glob("*.dist-info/RECORD"))
    )
