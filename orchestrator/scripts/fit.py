"""Turn one call of `model.fit` into the engine's objects, and train it, restore it, or leave it to Keras."""

import contextlib
import dataclasses
import functools
import io
import signal
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from orchestrator.checkpoints.folder import FITS, INDEX, Checkpoints
from orchestrator.compat import keras_fit
from orchestrator.diagnostics.graph import stateful_random_ops
from orchestrator.errors import Stopped, UserError
from orchestrator.scripts.divided import DividedSteppers, require_dividable, undividable
from orchestrator.scripts.epochs import Epochs, Evaluator, begin_epoch
from orchestrator.scripts.fit_call import FitCall
from orchestrator.scripts.fit_record import FitRecord
from orchestrator.scripts.keras_callbacks import KerasCallbacks
from orchestrator.scripts.postmortem import FitCourse, report_unexamined
from orchestrator.scripts.runtime import check_runtime, choose_plan
from orchestrator.scripts.session import ScriptRun, Trained
from orchestrator.scripts.sources import FitSource, Unsupported, open_source
from orchestrator.scripts.stepper import Steppers, optimizers_of
from orchestrator.scripts.stream import Stream
from orchestrator.terminal import note
from orchestrator.training.callbacks.meter import Meter
from orchestrator.training.loop import Loop
from orchestrator.training.postmortem.inquiry import Fault
from orchestrator.training.progress import Progress
from orchestrator.training.state import Saver, TrainingState

_UNKNOWN_STEPS = 1 << 62  # until the last epoch has ended
KerasFit = Callable[..., keras.callbacks.History]


def fit(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall
) -> keras.callbacks.History:
    """What `model.fit` returns, with the model and its optimizer left as Keras would leave them."""
    if not model.compiled or call.epochs <= call.initial_epoch or script.is_in_fit:
        return keras_fit_method(model, **vars(call))
    script.begin_fit(model)
    script.is_in_fit = True
    try:
        if obstacle := call.obstacle(model):
            return _fit_in_keras(script, keras_fit_method, model, call, obstacle)
        training, validation = call.training_and_validation()
        adapter = keras_fit.data_adapter(
            *training,
            batch_size=call.batch_size,
            steps_per_epoch=call.steps_per_epoch,
            shuffle=call.shuffle,
            class_weight=call.class_weight,
        )
        size = call.validation_batch_size or call.batch_size
        held_out = validation and keras_fit.data_adapter(
            *validation, batch_size=size, steps_per_epoch=call.validation_steps
        )
        try:
            source = open_source(adapter, call.shuffle, (script.seeds.seed, script.fits))
            validation_source = open_source(held_out, False, ()) if held_out else None
        except Unsupported as obstacle:
            # A generator has given its first batches to the adapter, so Keras must read it through that.
            opened = dataclasses.replace(
                call,
                x=adapter,
                y=None,
                sample_weight=None,
                validation_data=held_out and (held_out,),
                validation_split=0.0,
            )
            return _fit_in_keras(script, keras_fit_method, model, opened, str(obstacle))
        with script.run.cadence.ledger.phase("other"):
            return _fit_in_engine(script, model, call, source, validation_source)
    except Stopped as stop:
        if stop.exit_status != 128 + signal.SIGINT:
            raise SystemExit(stop.exit_status) from None  # Python raises KeyboardInterrupt for Ctrl-C alone
        raise
    finally:
        script.is_in_fit = False


def _fit_in_engine(
    script: ScriptRun,
    model: keras.Model,
    call: FitCall,
    source: FitSource,
    validation_source: FitSource | None,
) -> keras.callbacks.History:
    run, ledger = script.run, script.run.cadence.ledger
    folder = run.recorder.files / FITS / str(script.fits)
    with contextlib.ExitStack() as stack:
        steppers = _steppers(script, model, [source, validation_source])
        open_stream = functools.partial(Stream, seeds=script.seeds, is_divided=bool(run.team))
        stream = stack.enter_context(contextlib.closing(open_stream(source, call.steps_per_epoch)))
        stream.restart()
        given = _without_backups(script, call.callback_list)
        params = {"verbose": call.verbose, "epochs": call.epochs, "steps": stream.steps_per_epoch}
        callbacks = KerasCallbacks(model, given, _EpochLog(script), **params)
        _point_out_batch_hooks(script, callbacks)
        stack.enter_context(callbacks.noting_saves())
        model.stop_training = False
        # A resumed call begins as the first one did, so that it traces the same step. That has been shown.
        with (
            contextlib.redirect_stdout(io.StringIO())
            if (folder / INDEX).exists()
            else contextlib.nullcontext()
        ):
            callbacks.all.on_train_begin()
            begin_epoch(model, callbacks, stream, call.initial_epoch)
        if stream.next_item is None:
            raise UserError("The data that was given to fit has no batches.")
        script.trained = Trained(
            model, keras.utils.unpack_x_y_sample_weight(source.packer()(stream.peek()))[0]
        )

        with ledger.phase("compile"):
            check_runtime(script)
            stepper = steppers.for_training(stream)
            stepper.take_batches(one_at_a_time=bool(callbacks.with_train_batch_hooks))
            step = stepper.traced_step()
            state = TrainingState({"model": model}, optimizers_of(model), step)
            record = FitRecord.of(call, stream, validation_source, state, step)
            earlier = record.compare(script, folder)
            stepper.plan = choose_plan(script, model, call, stepper, state, stream, earlier)
            stepper.has_run = True
            dataclasses.replace(record, xla=stepper.plan.xla).write(folder)
        _point_out_random_ops(script, step, is_resumed=earlier is not None)

        evaluator = None
        if validation_source:
            held_out = open_stream(validation_source, call.validation_steps, restarts=True)
            stack.callback(held_out.close)
            evaluator = Evaluator(
                model, held_out, callbacks, steppers.for_validation, call.validation_freq, ledger
            )
        callbacks.watch(skipped=[call.x, call.validation_data])
        epochs = Epochs(
            script,
            model,
            callbacks,
            stream,
            stepper,
            steppers.counters,
            evaluator,
            call.initial_epoch,
            call.epochs - 1,
        )
        checkpoints = Checkpoints(folder, run.config.checkpoint.keep, run.recorder.sync)
        stack.callback(checkpoints.close)
        saver = Saver(state, checkpoints, requires_finite=False)
        course = FitCourse(script, model, stream, stepper, saver, callbacks)
        progress = _starting_point(script, epochs, saver)

        no_rates = np.zeros(0)  # `_EpochLog` logs the rate
        meter = Meter(None, run.recorder, ledger, run.device.sample, lambda _: no_rates)
        # The course is first, since a callback such as TerminateOnNaN may raise on seeing the loss.
        Loop(stepper, stream, run.cadence, saver, [course, epochs, meter]).run(progress)
        script.examples = progress.examples
    if isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.all.on_train_end(epochs.logs)
    return model.history


def _steppers(
    script: ScriptRun, model: keras.Model, sources: list[FitSource | None]
) -> Steppers | DividedSteppers:
    run = script.run
    whole = Steppers.of(model, script.seeds, script.fits, run.config.trainer.fast_paths)
    if not run.team:
        return whole
    require_dividable(model, sources)
    run.team.forget()  # the last call's model and data
    return DividedSteppers(whole, model, run.team, run.config.seed)


def _starting_point(script: ScriptRun, epochs: Epochs, saver: Saver) -> Progress:
    checkpoint = saver.checkpoints.newest()
    if checkpoint:
        progress = Progress(**checkpoint.progress)
        saver.state.refuse_mismatches(checkpoint)
        with script.run.cadence.ledger.phase("startup"):
            epochs.restore(progress, lambda: saver.state.restore(checkpoint))
        saver.checkpoints.adopt(checkpoint)
    else:
        progress = Progress(script.step, _UNKNOWN_STEPS, reviewed_step=script.step, examples=script.examples)
        if epochs.callbacks.appends_to_a_log:  # so that a resume knows where the log ended
            epochs.before_saving(progress)
            saver.checkpoints.save(saver.snapshot(progress))
    if progress.finished:
        note(f"Restored call {script.fits} of fit, which had finished.")
    elif not script.has_noted_continuation:
        script.run.note_continuation(
            progress.step, f", in epoch {epochs.epoch + 1} of call {script.fits} of fit"
        )
        script.has_noted_continuation = True
    return progress


def _without_backups(script: ScriptRun, callbacks: list[Any]) -> list[Any]:
    kept = [each for each in callbacks if not isinstance(each, keras.callbacks.BackupAndRestore)]
    if len(kept) < len(callbacks):
        script.say_once(
            "BackupAndRestore is left out: the run's own checkpoints resume exactly, and it would not."
        )
    return kept


def _point_out_batch_hooks(script: ScriptRun, callbacks: KerasCallbacks) -> None:
    if names := callbacks.with_train_batch_hooks:
        script.say_once(
            f"{' and '.join(names)} gets every batch, so each step returns to Python. "
            "That costs up to a millisecond a step, which matters only for a small model."
        )


def _point_out_random_ops(script: ScriptRun, step: Any, is_resumed: bool) -> None:
    if names := stateful_random_ops(step):
        cause = f"the step uses {', '.join(names)}, whose state no checkpoint can hold"
        script.not_exact(cause) if is_resumed else script.say_once(
            f"warning: {cause}, so a resume would not be exact."
        )


def _fit_in_keras(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall, obstacle: str
) -> keras.callbacks.History:
    if script.run.team:
        raise undividable(obstacle)
    script.say_once(
        f"This fit runs in Keras's own loop, because {obstacle}. It is tracked, but is no quicker, "
        "and after a kill it trains again from its start."
    )
    if script.run.earlier:
        script.not_exact("a call that runs in Keras's own loop is trained again, and may end differently")
    tracking = _KerasLoopLog(script)
    if isinstance(call.callbacks, keras.callbacks.CallbackList):
        tracking.set_model(model)
        call.callbacks.callbacks.append(tracking)
        try:
            return keras_fit_method(model, **vars(call))
        finally:
            call.callbacks.callbacks.remove(tracking)
    return keras_fit_method(model, **vars(call) | {"callbacks": [*call.callback_list, tracking]})


class _EpochLog(keras.callbacks.Callback):
    def __init__(self, script: ScriptRun) -> None:
        super().__init__()
        self._script = script

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scalars = {name: np.asarray(value) for name, value in logs.items() if not keras.tree.is_nested(value)}
        numbers = {
            name: float(value)
            for name, value in scalars.items()
            if not value.ndim and value.dtype.kind in "biuf"
        }
        for optimizer in list(optimizers_of(self.model).values())[-1:]:
            numbers.setdefault("learning_rate", float(optimizer.learning_rate))
        self._script.log_epoch(numbers)


class _KerasLoopLog(_EpochLog):
    async_safe = True  # or Keras would wait for each step's results

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step = self._script.step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._script.step = self._first_step + batch + self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not np.isfinite(logs.get("loss", 0)).all():
            fault = Fault("loss", self._first_step + 1, self._script.step)
            report_unexamined(self._script.run, fault, "a fit in Keras's own loop cannot be replayed")
        super().on_epoch_end(epoch, logs)
        self._script.run.recorder.log_metrics(
            self._script.step, {"time/total_s": self._script.run.cadence.ledger.metrics()["time/total_s"]}
        )
