"""Act before a package is imported. The hooks of `wrapt` run only afterwards."""

import builtins
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.compat.patches import Patches


@contextmanager
def before_first_import(packages: Container[str], call: Callable[[], None]) -> Iterator[None]:
    """Call `call` once, when an import statement within the block first names one of the packages."""
    real_import = builtins.__import__

    def announcing_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and name.partition(".")[0] in packages:
            patches.close()
            call()
        return real_import(name, globals, locals, fromlist, level)

    with Patches() as patches:
        patches.replace(builtins, "__import__", announcing_import)
        yield
