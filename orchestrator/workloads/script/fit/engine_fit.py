"""Turn one call of `model.fit` into the engine's objects, and train it or restore it."""

import contextlib
import dataclasses
import functools
import io
from typing import Any

import keras

from orchestrator.analysis.graph import all_nodes, stateful_random_ops
from orchestrator.compat import keras_fit
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import UNKNOWN_STEPS, Progress
from orchestrator.engine.state import Saver, TrainingState
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.keras_step import KerasStep, learning_rates
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.folder import FITS
from orchestrator.terminal import note
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.callback_reach import reachable_arrays
from orchestrator.workloads.script.fit.checkpoints import FitCheckpoints
from orchestrator.workloads.script.fit.divided import (
    divided_stepper,
    require_additive_metrics,
    require_dividable,
)
from orchestrator.workloads.script.fit.epoch_log import EpochLog
from orchestrator.workloads.script.fit.epochs import STATE, Epochs, begin_epoch
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from orchestrator.workloads.script.fit.postmortem import FitReplaySource
from orchestrator.workloads.script.fit.record import FitRecord
from orchestrator.workloads.script.fit.runtime import check_runtime, tune
from orchestrator.workloads.script.fit.scored_rows import tag_scored_rows
from orchestrator.workloads.script.fit.sources import FitSource
from orchestrator.workloads.script.fit.steppers import Steppers
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.fit.validation import FitValidation
from orchestrator.workloads.script.session import ScriptRun, Trained
from orchestrator.workloads.training import Training, continue_if_given_time


class EngineFit:
    """One call of `fit` in the engine. `run` must follow at once, since it closes what is opened here.

    Args:
        sources: That of the training data, and then that of the validation data if there is any.
    """

    def __init__(
        self, script: ScriptRun, model: keras.Model, call: FitCall, sources: list[FitSource]
    ) -> None:
        self._script = script
        self._model = model
        self._call = call
        self._validation_source = next(iter(sources[1:]), None)
        self._folder = script.run.recorder.files / FITS / str(script.fits)
        self._earlier = FitRecord.read(self._folder)
        if self._earlier and (difference := script.files.difference_before_fit()):
            script.differs(difference)
        _shield_from_callbacks(sources, call, model)
        self._first_start: FitRecord | None = None
        self._is_in_batch = False
        self._shard_seed, _ = shuffle_seeds(script)
        with contextlib.ExitStack() as stack:
            self._checkpoints = FitCheckpoints(script, self._folder)
            stack.callback(self._checkpoints.close)
            self._steppers = Steppers.of(
                model, script.seeds, script.fits, script.run.config.trainer.fast_paths
            )
            if team := script.run.team:
                require_dividable(model, sources)
                team.forget()  # the last call's model and data
            self._train_function = model.train_function
            self._stream = self._open_stream(sources[0], call.steps_per_epoch, restarts=False)
            stack.callback(self._stream.close)
            if batch := self._stream.restart():
                keras_fit.build_under_strategy(model, sources[0].pack(batch))
            self._epoch_log = EpochLog(script)
            self._callbacks = self._make_callbacks()
            self._settings = self._callbacks.settings().digests
            stack.enter_context(self._callbacks.noting_saves())
            self._stack = stack.pop_all()

    def run(self) -> keras.callbacks.History:
        with self._stack:
            if not self._begin():
                return self._end(None)
            stepper, state = self._compile()
            logs = self._train(stepper, state)
        history = self._end(logs)
        self._script.note_changing_values(self._settings, self._callbacks.settings().digests)
        return history

    def _open_stream(self, source: FitSource, steps: int | None, restarts: bool) -> Stream:
        is_divided = bool(self._script.run.team)
        return Stream(
            source, steps, self._script.seeds, self._model.steps_per_execution, restarts, is_divided
        )

    def _make_callbacks(self) -> KerasCallbacks:
        call = self._call
        callbacks = KerasCallbacks(
            self._model,
            call.callback_list,
            self._epoch_log,
            [call.x, call.validation_data],
            self._script.files.written,
            verbose=call.verbose,
            epochs=call.epochs,
            steps=self._stream.steps_per_epoch,
        )
        _warn_of_batch_hooks(self._script, callbacks)
        return callbacks

    def _begin(self) -> bool:
        """Call the hooks that come before the first step, and return whether any epoch is left to train."""
        model = self._model
        is_resumed = self._checkpoints.had_any
        model.stop_training = False
        # On resume, the begin hooks run again so that the same step is traced. Their output has been shown.
        with contextlib.ExitStack() as stack:
            if is_resumed:
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            self._callbacks.all.on_train_begin()
            # A script that continues from its own checkpoint goes back to where this call first started.
            has_own_checkpoint = self._script.files.has_read_own_checkpoint or self._callbacks.has_backup
            if has_own_checkpoint and is_resumed:
                self._first_start = self._earlier
            self._call = _with_initial_epoch(model, self._call, self._first_start)
            if self._call.initial_epoch >= self._call.epochs:
                return False
            begin_epoch(model, self._callbacks, self._stream, self._call.initial_epoch)
            if self._stream.next_item is None:
                raise UserError("The data that was given to fit has no batches.")
            self._begin_batch()
        first_batch = self._stream.source.pack(self._stream.peek())
        self._script.trained = Trained(model, keras.utils.unpack_x_y_sample_weight(first_batch)[0])
        return True

    def _begin_batch(self) -> None:
        """Call the first batch's hook now, since `fit` traces the step with the values that it sets."""
        is_hook_first = self._earlier is None or self._earlier.follows_batch_hook
        if self._callbacks.with_train_batch_hooks and is_hook_first:
            self._callbacks.all.on_train_batch_begin(0)
            self._is_in_batch = True

    def _compile(self) -> tuple[Stepper[KerasStep], TrainingState]:
        """Trace the step, compare the call with that of an earlier start, and decide on XLA."""
        script = self._script
        stream = self._stream
        settings = self._settings | self._callbacks.begun_settings()
        with script.run.cadence.ledger.phase("compile"):
            check_runtime(script)
            stepper = self._steppers.for_training(stream)
            stepper.limit_blocks(stream.most_steps)
            step = stepper.traced_step()
            if script.run.team:
                require_additive_metrics(self._model, stream)
            state = stepper.step.variables(step)
            rates = _starting_rates(state, self._first_start)
            record = FitRecord.of(self._call, stream, self._validation_source, state, step, rates, settings)
            if self._earlier:
                self._compare(record, self._earlier)
            tune(script, self._model, self._call, stepper, state, stream, self._earlier)
            dataclasses.replace(record, xla=stepper.plan.xla).write(self._folder)
        if names := stateful_random_ops(step):
            cause = f"the step uses {', '.join(names)}, whose state no checkpoint can hold"
            script.cannot_resume_exactly(cause, is_resumed=self._earlier is not None)
        tag_scored_rows(script.run.recorder, self._call)
        return stepper, state

    def _compare(self, record: FitRecord, earlier: FitRecord) -> None:
        script = self._script
        is_resumed = self._checkpoints.had_any
        has_own_file = self._first_start is not None or script.files.has_read_own_file
        record.compare(earlier, script, expects_other_weights=has_own_file and is_resumed)
        script.has_retrained |= not is_resumed

    def _divided_if_needed(self, whole: Stepper, stream: Stream) -> Stepper:
        if team := self._script.run.team:
            return divided_stepper(whole, stream, team, self._shard_seed)
        return whole

    def _make_validation(self) -> FitValidation | None:
        if self._validation_source is None:
            return None
        run = self._script.run
        stream = self._open_stream(self._validation_source, self._call.validation_steps, restarts=True)
        self._stack.callback(stream.close)

        def get_stepper() -> Stepper:
            return self._divided_if_needed(self._steppers.for_validation(stream), stream)

        # An undivided stepper is looked up at each pass, since a callback may make a new `test_function`.
        getter = functools.cache(get_stepper) if run.team else get_stepper
        return FitValidation(run, self._model, stream, self._callbacks, getter)

    def _train(self, whole: Stepper[KerasStep], state: TrainingState) -> dict[str, Any] | None:
        """Run the loop from the newest checkpoint or from the start, and return the last epoch's logs."""
        script = self._script
        stream = self._stream
        stepper = self._divided_if_needed(whole, stream)
        validation = self._make_validation()
        notes = script.run.recorder.files.parent / FITS / str(script.fits)
        self._stack.enter_context(self._callbacks.watching(notes))
        epochs = Epochs(
            script,
            self._model,
            self._call,
            self._callbacks,
            self._epoch_log,
            stream,
            stepper,
            whole.step,
            validation,
            self._call.initial_epoch,
            step_calls_python=_calls_python(whole.traced_step()),
            train_function=self._train_function,
            is_in_batch=self._is_in_batch,
        )
        epochs.limit_reading()
        saver = Saver(state, self._checkpoints, requires_finite=False, parts={STATE: epochs})
        course = FitReplaySource(script, self._model, stream, stepper, saver, self._callbacks)
        progress = _starting_point(script, epochs, saver, self._checkpoints.is_always_kept)
        # The course is first, since a callback such as TerminateOnNaN may raise on seeing the loss.
        Training(script.run, stepper, stream, saver, [course, epochs], LearningRates([])).train(progress)
        script.examples = progress.examples
        if progress.stopped_by == "time":
            script.note_time_is_up()
        return epochs.logs

    def _end(self, logs: Any) -> keras.callbacks.History:
        model = self._model
        if isinstance(model.optimizer, keras.Optimizer):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self._callbacks.all.on_train_end(logs)
        return model.history


def shuffle_seeds(script: ScriptRun) -> tuple[int, int]:
    return script.seeds.for_fit(script.fits, script.step - script.trained_since)


def _shield_from_callbacks(sources: list[FitSource], call: FitCall, model: keras.Model) -> None:
    """Copy the arrays that a callback could write to. `fit` trains on a copy of all of them."""
    arrays = [array for callback in call.callback_list for array in reachable_arrays(callback, model)]
    for source in sources:
        source.copy_shared(arrays)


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


def _starting_point(script: ScriptRun, epochs: Epochs, saver: Saver, is_kept: bool) -> Progress:
    with script.run.cadence.ledger.phase("startup"):
        progress = saver.restore(functools.partial(epochs.replay, saver.state))
    if progress:
        script.restore(progress.callback_states[STATE]["script"], progress)
        continue_if_given_time(script.run, progress, {})
    else:
        progress = Progress(script.step, UNKNOWN_STEPS, reviewed_step=script.step, examples=script.examples)
        # The script may load what its callback has saved, and a resume must then find the real start.
        if is_kept and epochs.callbacks.saves_the_model:
            epochs.before_saving(progress)
            saver.save(progress)
    if progress.finished:
        note(f"Restored call {script.fits} of fit, which had finished.")
    elif not script.has_noted_continuation:
        script.run.note_continuation(
            progress.step, f", in epoch {epochs.epoch + 1} of call {script.fits} of fit"
        )
        script.has_noted_continuation = True
    return progress


def _warn_of_batch_hooks(script: ScriptRun, callbacks: KerasCallbacks) -> None:
    names = callbacks.with_train_batch_hooks
    if names and callbacks.all.model.steps_per_execution == 1:
        script.say_once(
            f"{' and '.join(names)} gets every batch, so each step returns to Python. "
            "That costs up to a millisecond a step, which matters only for a small model."
        )
