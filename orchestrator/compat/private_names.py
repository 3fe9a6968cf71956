"""Find out whether the installed Keras and TensorFlow have the private names that a feature needs."""

import functools
import importlib
import inspect
import pkgutil
import platform
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import UserError
from orchestrator.terminal import warn

_TESTED_VERSIONS = "'tensorflow>=2.21,<2.23' 'keras>=3.13.2,<3.17'"
_warn_once = functools.cache(warn)


@dataclass(frozen=True)
class PrivateNames:
    """The private names that one feature of ours uses.

    Attributes:
        without: What happens when a name is missing, as the end of a sentence.
        names: Each is `module:name` or `module:Class.attribute`. The attribute may be one of instances.
    """

    without: str
    names: tuple[str, ...]

    def obstacle(self) -> str | None:
        """Return which library lacks which name, or None if all are there."""
        for name in self.names:
            if not is_present(name):
                library = importlib.import_module(name.partition(":")[0].partition(".")[0])
                version = getattr(library, "__version__", f"of Python {platform.python_version()}")
                return f"{library.__name__} {version} has no {name.replace(':', '.')}"
        return None

    def is_usable(self) -> bool:
        """Return whether all names are there. If not, say once what happens instead."""
        obstacle = self.obstacle()
        if obstacle:
            _warn_once(f"{obstacle}, so {self.without}.")
        return obstacle is None

    def require(self) -> None:
        """Stop a feature that has no public way to do its work.

        Raises:
            UserError: A name is missing.
        """
        if obstacle := self.obstacle():
            raise UserError(
                f"{obstacle}, so {self.without}.\n"
                f"Install versions that have it: pip install {_TESTED_VERSIONS}"
            )


@functools.cache
def is_present(name: str) -> bool:
    """Return whether a name exists. No object is made, since that could start TensorFlow or draw a seed."""
    module, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    except (ImportError, AttributeError):
        return False
    return hasattr(owner, attribute) or _code_mentions(owner, attribute)


def _code_mentions(owner: Any, attribute: str) -> bool:
    """Return whether a function, or a method of a class, uses an attribute of this name."""
    members = [owner]
    if inspect.isclass(owner):
        members = [member for base in owner.__mro__ for member in vars(base).values()]
    unwrapped = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return any(attribute in each.__code__.co_names for each in unwrapped if inspect.isfunction(each))
