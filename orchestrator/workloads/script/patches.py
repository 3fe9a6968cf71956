"""Install the patches that make a script repeatable and put the engine behind `fit`, and undo them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.compat import features
from orchestrator.compat.model_patches import intercept_fit
from orchestrator.compat.patches import Patches
from orchestrator.compat.python import before_each_exit_handler
from orchestrator.runtime.devices.runtime import set_threads
from orchestrator.runtime.stacks import is_users_file
from orchestrator.workloads.script.random_streams import has_running_threads
from orchestrator.workloads.script.seeds import undisturbed
from orchestrator.workloads.script.session import ScriptRun, current_run

_patches = Patches()  # of the script that this process has started last


@contextlib.contextmanager
def script_patches(script: ScriptRun) -> Iterator[None]:
    """Seed the script and patch its libraries. Importing and starting TensorFlow is left to the script.

    Execute the script and store its model within this. The libraries are then put back as they were, unless
    the script has left a thread or an exit handler, which must find them as its main body did.
    """
    _patches.close()
    files_with_exit_handlers: set[str] = set()
    try:
        _patches.on_import("tensorflow", functools.partial(_prepare_tensorflow, script))
        intercept_fit(_patches, _fit)
        script.seeds.apply(_patches)
        before_each_exit_handler(_patches, files_with_exit_handlers.add)
        yield
    finally:
        has_exit_handler = any(map(is_users_file, list(files_with_exit_handlers)))
        if not (has_exit_handler or has_running_threads()):
            _patches.close()


@contextlib.contextmanager
def fit_in_engine() -> Iterator[None]:
    """Put the engine behind `fit`, and change nothing else."""
    with Patches() as patches:
        intercept_fit(patches, _fit)
        yield


def _prepare_tensorflow(script: ScriptRun, tf: Any) -> None:
    with undisturbed():
        from orchestrator.compat.tensorflow import deterministic_ops
        from orchestrator.workloads.script.pipelines import make_repeatable

    set_threads(tf, script.run.device.threads)
    script.device.follow(_patches, tf)
    # A global seed would change what the script's seeded operations draw, unless that can be undone.
    if features.RANDOM_OPERATIONS.is_usable():
        with undisturbed():
            script.seeds.apply_to_tensorflow(_patches)
    if script.run.config.device.deterministic:
        _patches.enter_context(deterministic_ops())
    if features.PIPELINES.is_usable():
        make_repeatable(_patches, script.seeds)


def _fit(keras_fit: Callable, model: Any, /, *arguments: Any, **named: Any) -> Any:
    """Train in the engine. Outside a run of ours, `fit` stays Keras's own."""
    script = current_run()
    if script is None:
        return keras_fit(model, *arguments, **named)
    with undisturbed():
        from orchestrator.workloads.script.fit import dispatch as engine
        from orchestrator.workloads.script.fit.call import FitCall
    with script.failed_writes.noting():
        return engine.fit(script, keras_fit, model, FitCall(*arguments, **named))
