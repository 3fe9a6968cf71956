"""Take one call of `model.fit`, and give it to the engine or leave it to Keras."""

import dataclasses
import signal

import keras

from orchestrator.compat import keras_fit
from orchestrator.errors import Stopped
from orchestrator.store.checkpoints.folder import FITS
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.engine_fit import EngineFit, shuffle_seeds
from orchestrator.workloads.script.fit.keras_loop import KerasFit, fit_in_keras
from orchestrator.workloads.script.fit.sources import Unsupported, open_source, open_validation_source
from orchestrator.workloads.script.session import ScriptRun


def fit(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall
) -> keras.callbacks.History:
    """Return what `model.fit` does, with the model and its optimizer left as Keras would leave them."""
    if not model.compiled or call.epochs <= call.initial_epoch or script.is_in_fit:
        return keras_fit_method(model, **vars(call))
    script.is_in_fit = True
    try:
        if _has_no_time_for_a_call(script):
            script.end_for_time()
        script.begin_fit(model)
        if obstacle := call.obstacle(model):
            return fit_in_keras(script, keras_fit_method, model, call, obstacle)
        return _fit_on_opened_data(script, keras_fit_method, model, call)
    except Stopped as stop:
        if stop.exit_status != 128 + signal.SIGINT:
            raise SystemExit(stop.exit_status) from None  # Python raises KeyboardInterrupt for Ctrl-C alone
        raise
    finally:
        script.is_in_fit = False


def _has_no_time_for_a_call(script: ScriptRun) -> bool:
    """Return whether the time has run out in an earlier call, or since it.

    The first call always trains, and one that an earlier start has begun is always restored.
    """
    if script.stopped_by == "time":
        return True
    if script.stopped_by or not script.fits or not script.run.cadence.is_out_of_time():
        return False
    return not (script.run.recorder.files / FITS / str(script.fits + 1)).exists()


def _fit_on_opened_data(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall
) -> keras.callbacks.History:
    training, validation = call.training_and_validation()
    adapter = keras_fit.data_adapter(
        *training,
        batch_size=call.batch_size,
        steps_per_epoch=call.steps_per_epoch,
        shuffle=call.shuffle,
        class_weight=call.class_weight,
    )
    held_out = []
    if validation:
        size = call.validation_batch_size or call.batch_size
        steps = call.validation_steps
        held_out.append(keras_fit.validation_adapter(*validation, batch_size=size, steps_per_epoch=steps))
    try:
        if adapter.num_batches == 0:
            raise Unsupported("its data has no batches")
        sources = [open_source(adapter, call.shuffle, shuffle_seeds(script))]
        sources += map(open_validation_source, held_out)
        if strategy := keras_fit.strategy_of(model):
            for source in sources:
                source.distribute(strategy.num_replicas_in_sync)
    except Unsupported as obstacle:
        # A generator has given its first batches to the adapter, so Keras must read it through that.
        opened = dataclasses.replace(
            call,
            x=adapter,
            y=None,
            sample_weight=None,
            validation_data=tuple(held_out) or None,
            validation_split=0.0,
        )
        return fit_in_keras(script, keras_fit_method, model, opened, str(obstacle))
    with script.run.cadence.ledger.phase("other"):
        return EngineFit(script, model, call, sources).run()
