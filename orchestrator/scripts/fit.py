"""Turn one call of `model.fit` into the engine's objects, and train it, restore it, or leave it to Keras."""

import contextlib
import dataclasses
import functools
import io
import signal
from typing import Any

import keras
import numpy as np

from orchestrator.checkpoints.folder import FITS
from orchestrator.compat import keras_fit
from orchestrator.diagnostics.graph import all_nodes, stateful_random_ops
from orchestrator.errors import Stopped, UserError
from orchestrator.scripts.divided import DividedSteppers, require_dividable
from orchestrator.scripts.epoch_log import EpochLog
from orchestrator.scripts.epochs import Epochs, Evaluator, begin_epoch
from orchestrator.scripts.fit_call import FitCall
from orchestrator.scripts.fit_checkpoints import FitCheckpoints
from orchestrator.scripts.fit_record import FitRecord
from orchestrator.scripts.keras_callbacks import KerasCallbacks
from orchestrator.scripts.keras_loop import KerasFit, fit_in_keras
from orchestrator.scripts.postmortem import FitCourse
from orchestrator.scripts.runtime import check_runtime, choose_plan
from orchestrator.scripts.scored_rows import StreamedTargets, tag_scored_rows
from orchestrator.scripts.session import ScriptRun, Trained
from orchestrator.scripts.sources import FitSource, Unsupported, open_source
from orchestrator.scripts.stepper import Steppers, learning_rates, optimizers_of
from orchestrator.scripts.stream import Stream
from orchestrator.terminal import note
from orchestrator.training.callbacks.meter import Meter
from orchestrator.training.loop import Loop
from orchestrator.training.progress import Progress
from orchestrator.training.state import Saver, TrainingState

_UNKNOWN_STEPS = 1 << 62  # until the last epoch has ended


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
            return fit_in_keras(script, keras_fit_method, model, call, obstacle)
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
            source = open_source(adapter, call.shuffle, _shuffle_seeds(script, model))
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
            return fit_in_keras(script, keras_fit_method, model, opened, str(obstacle))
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
    run = script.run
    ledger = run.cadence.ledger
    folder = run.recorder.files / FITS / str(script.fits)
    earlier = FitRecord.read(folder)
    if earlier and (difference := script.files.difference_before_fit()):
        script.differs(difference)
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(contextlib.closing(FitCheckpoints(script, folder)))
        steppers = _steppers(script, model, [source, validation_source])
        open_stream = functools.partial(
            Stream,
            seeds=script.seeds,
            steps_per_execution=model.steps_per_execution,
            is_divided=bool(run.team),
        )
        stream = stack.enter_context(contextlib.closing(open_stream(source, call.steps_per_epoch)))
        stream.restart()
        params = {"verbose": call.verbose, "epochs": call.epochs, "steps": stream.steps_per_epoch}
        data = [call.x, call.validation_data]
        callbacks = KerasCallbacks(
            model, call.callback_list, EpochLog(script), data, script.files.written, **params
        )
        _point_out_batch_hooks(script, callbacks)
        settings = callbacks.settings().digests
        stack.enter_context(callbacks.noting_saves())
        model.stop_training = False
        # On resume, the begin hooks run again so that the same step is traced. Their output has been shown.
        with contextlib.redirect_stdout(io.StringIO()) if checkpoints.had_any else contextlib.nullcontext():
            callbacks.all.on_train_begin()
            # A script that continues from its own checkpoint goes back to where this call first started.
            has_own_checkpoint = script.files.has_read_own_checkpoint or callbacks.has_backup
            first_start = earlier if has_own_checkpoint and checkpoints.had_any else None
            call = _with_initial_epoch(model, call, first_start)
            if call.initial_epoch >= call.epochs:
                return _end(model, callbacks, None)
            begin_epoch(model, callbacks, stream, call.initial_epoch)
        if stream.next_item is None:
            raise UserError("The data that was given to fit has no batches.")
        script.trained = Trained(
            model, keras.utils.unpack_x_y_sample_weight(source.packer()(stream.peek()))[0]
        )

        with ledger.phase("compile"):
            check_runtime(script)
            stepper = steppers.for_training(stream)
            stepper.take_batches(stream.most_steps)
            step = stepper.traced_step()
            state = TrainingState({"model": model}, optimizers_of(model), step)
            rates = _starting_rates(state, first_start)
            record = FitRecord.of(call, stream, validation_source, state, step, rates, settings)
            if earlier:
                has_own_file = has_own_checkpoint or script.files.has_read_own_file
                record.compare(earlier, script, expects_other_weights=has_own_file and checkpoints.had_any)
                script.has_retrained |= not checkpoints.had_any
            stepper.plan = choose_plan(script, model, call, stepper, state, stream, earlier)
            stepper.has_run = True
            dataclasses.replace(record, xla=stepper.plan.xla).write(folder)
        _point_out_random_ops(script, step, is_resumed=earlier is not None)
        tag_scored_rows(script.run.recorder, call)

        evaluator = None
        if validation_source:
            held_out = open_stream(validation_source, call.validation_steps, restarts=True)
            stack.callback(held_out.close)
            targets = None
            if not validation_source.is_cheap:
                targets = StreamedTargets(run.recorder, validation_source.structure)
            evaluator = Evaluator(
                model, held_out, callbacks, steppers.for_validation, call.validation_freq, ledger, targets
            )
        stack.enter_context(callbacks.watching(run.recorder.files.parent / FITS / str(script.fits)))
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
            step_calls_python=bool(source.makers()) and _calls_python(step),
        )
        epochs.limit_reading()
        saver = Saver(state, checkpoints, requires_finite=False)
        course = FitCourse(script, model, stream, stepper, saver, callbacks)
        progress = _starting_point(script, epochs, saver, checkpoints.is_always_kept)

        no_rates = np.zeros(0)  # `EpochLog` logs the rate
        meter = Meter(None, run.recorder, ledger, run.device.sample, lambda _: no_rates)
        # The course is first, since a callback such as TerminateOnNaN may raise on seeing the loss.
        Loop(stepper, stream, run.cadence, saver, [course, epochs, meter]).run(progress)
        script.examples = progress.examples
    history = _end(model, callbacks, epochs.logs)
    script.note_changing_values(settings, callbacks.settings().digests)
    return history


def _end(model: keras.Model, callbacks: KerasCallbacks, logs: Any) -> keras.callbacks.History:
    if isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.all.on_train_end(logs)
    return model.history


def _shuffle_seeds(script: ScriptRun, model: keras.Model) -> tuple[int, int]:
    return script.seeds.for_fit(script.fits, script.step - script.trained_since)


def _with_initial_epoch(model: keras.Model, call: FitCall, first_start: FitRecord | None) -> FitCall:
    """Return the call with the epoch that it starts from, which `BackupAndRestore` may have set."""
    if first_start and first_start.initial_epoch is not None:
        keras_fit.forget_restored_epoch(model)
        return dataclasses.replace(call, initial_epoch=first_start.initial_epoch)
    return dataclasses.replace(call, initial_epoch=keras_fit.restored_epoch(model) or call.initial_epoch)


def _starting_rates(state: TrainingState, first_start: FitRecord | None) -> list[float]:
    """Return the optimizers' rates, or their first ones if they were loaded from the script's checkpoint."""
    if first_start and first_start.rates and any(int(each.iterations) for each in state.optimizers):
        return first_start.rates
    return learning_rates(state.optimizers)


def _calls_python(step: Any) -> bool:
    return any("PyFunc" in node.op for node in all_nodes(step.graph.as_graph_def()))


def _steppers(
    script: ScriptRun, model: keras.Model, sources: list[FitSource | None]
) -> Steppers | DividedSteppers:
    run = script.run
    whole = Steppers.of(model, script.seeds, script.fits, run.config.trainer.fast_paths)
    if not run.team:
        return whole
    require_dividable(model, sources)
    run.team.forget()  # the last call's model and data
    return DividedSteppers(whole, model, run.team, _shuffle_seeds(script, model)[0])


def _starting_point(script: ScriptRun, epochs: Epochs, saver: Saver, is_kept: bool) -> Progress:
    checkpoint = saver.checkpoints.newest()
    if checkpoint:
        progress = Progress(**checkpoint.progress)
        saver.state.refuse_mismatches(checkpoint)
        with script.run.cadence.ledger.phase("startup"):
            epochs.restore(progress, lambda: saver.state.restore(checkpoint))
        saver.checkpoints.adopt(checkpoint)
    else:
        progress = Progress(script.step, _UNKNOWN_STEPS, reviewed_step=script.step, examples=script.examples)
        # The script may load what its callback has saved, and a resume must then find the real start.
        if is_kept and epochs.callbacks.saves_the_model:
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


def _point_out_batch_hooks(script: ScriptRun, callbacks: KerasCallbacks) -> None:
    names = callbacks.with_train_batch_hooks
    if names and callbacks.all.model.steps_per_execution == 1:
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
