"""Put off the libraries that Keras imports for its audio, plotting and scikit-learn extras until their use.

They are a third of the CPU time that importing TensorFlow and Keras takes, and a run needs none of them.
A module that Keras renames no longer matches, and then imports its libraries as usual.
This is apart from `keras.py`, which imports Keras.
"""

import builtins
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.compat.patches import Patches
from orchestrator.lazy import lazy_exports

_LIBRARIES = ("scipy", "matplotlib", "sklearn")
# Keras's modules that tolerate a missing library, and the names that they import from it.
_OPTIONAL_IMPORTS = {
    "keras.src.utils.audio_dataset_utils": {"signal": "scipy.signal", "wavfile": "scipy.io.wavfile"},
    "keras.src.visualization.plot_image_gallery": {"plt": "matplotlib.pyplot"},
    "keras.src.visualization.plot_bounding_box_gallery": {"patches": "matplotlib.patches"},
}
# These derive classes from scikit-learn's, so they are imported anew when one is asked for.
_WRAPPERS = "keras.src.wrappers"


@contextmanager
def extras_deferred() -> Iterator[None]:
    """Import Keras within this."""
    real_import = builtins.__import__
    refused = set()

    def selective_import(name: str, globals: Any = None, *more: Any, **named: Any) -> Any:
        if name.startswith(_LIBRARIES) and globals:
            importer = globals.get("__name__", "")
            if importer in _OPTIONAL_IMPORTS or importer.startswith(_WRAPPERS):
                refused.add(importer)
                raise ImportError(name)
        return real_import(name, globals, *more, **named)

    with Patches() as patches:
        patches.replace(builtins, "__import__", selective_import)
        yield
    for importer in refused & _OPTIONAL_IMPORTS.keys():
        vars(sys.modules[importer]).update(
            {name: _LazyModule(module) for name, module in _OPTIONAL_IMPORTS[importer].items()}
        )
    if refused - _OPTIONAL_IMPORTS.keys():
        _defer_wrappers()


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


def _defer_wrappers() -> None:
    for name in [name for name in sys.modules if name.startswith(_WRAPPERS)]:
        del sys.modules[name]
    for public in sys.modules.keys() & {"keras.wrappers", "keras._tf_keras.keras.wrappers"}:
        members = vars(sys.modules[public])
        homes = {name: members.pop(name).__module__ for name in list(members) if not name.startswith("_")}
        members["__getattr__"] = lazy_exports(public, homes)
