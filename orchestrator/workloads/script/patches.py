"""Wait for the script to import TensorFlow and Keras in its own way, and then put the engine behind `fit`."""

import functools
from typing import Any

import wrapt

from orchestrator.compat import features
from orchestrator.runtime.devices.runtime import set_threads
from orchestrator.workloads.script.seeds import undisturbed
from orchestrator.workloads.script.session import ScriptRun, current_run


def install(script: ScriptRun) -> None:
    """For the rest of this process. This leaves starting TensorFlow to the script."""
    wrapt.register_post_import_hook(functools.partial(_prepare_tensorflow, script), "tensorflow")
    wrapt.register_post_import_hook(replace_fit, "keras")


def _prepare_tensorflow(script: ScriptRun, tf: Any) -> None:
    set_threads(tf, script.run.device.threads)
    script.device.follow(tf)
    # A global seed would change what the script's seeded operations draw, unless that can be undone.
    if features.RANDOM_OPERATIONS.is_usable():
        with undisturbed():
            script.seeds.apply_to_tensorflow()
    if script.run.config.device.deterministic:
        tf.config.experimental.enable_op_determinism()
    with undisturbed():
        from orchestrator.workloads.script.pipelines import make_repeatable
    if features.PIPELINES.is_usable():
        make_repeatable(script.seeds)


@functools.cache
def replace_fit(keras: Any) -> None:
    """Outside a run of ours, `fit` stays Keras's own."""
    keras_fit = keras.Model.fit

    @functools.wraps(keras_fit)
    def fit(model: Any, *arguments: Any, **named: Any) -> Any:
        if (script := current_run()) is None:
            return keras_fit(model, *arguments, **named)
        with undisturbed():
            from orchestrator.workloads.script.fit import dispatch as engine
            from orchestrator.workloads.script.fit.call import FitCall
        with script.failed_writes.noting():
            return engine.fit(script, keras_fit, model, FitCall(*arguments, **named))

    keras.Model.fit = fit
