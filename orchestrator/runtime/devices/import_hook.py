"""Keep TensorFlow quiet when it is the user's code that imports it first."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.runtime.devices.quiet import import_tensorflow


@contextmanager
def quiet_imports() -> Iterator[None]:
    """Code that imports TensorFlow or Keras within this gets them as `import_tensorflow` gives them."""
    if "tensorflow" in sys.modules:
        yield
        return
    real_import = builtins.__import__

    def quiet_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and name.partition(".")[0] in ("tensorflow", "keras"):
            builtins.__import__ = real_import
            if not sys.modules.keys() & {"tensorflow", "keras"}:
                import_tensorflow()
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = quiet_import
    try:
        yield
    finally:
        builtins.__import__ = real_import
