"""Calls of `fit` that are left to Keras's own loop."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.engine.postmortem.inquiry import Fault
from orchestrator.engine.progress import Progress
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.divided import undividable
from orchestrator.workloads.script.fit.epoch_log import EpochLog
from orchestrator.workloads.script.fit.postmortem import report_unexamined
from orchestrator.workloads.script.session import ScriptRun
from orchestrator.workloads.training import profiler_of

KerasFit = Callable[..., keras.callbacks.History]


def fit_in_keras(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall, obstacle: str
) -> keras.callbacks.History:
    """Track a call that the engine cannot take."""
    if script.run.team:
        raise undividable(obstacle)
    script.device.check(tf)
    script.say_once(
        f"This fit runs in Keras's own loop, because {obstacle}. It is tracked, but is no quicker, "
        "and after a kill it trains again from its start."
    )
    if script.run.earlier:
        script.has_retrained = True
        script.not_exact("a call that runs in Keras's own loop is trained again, and may end differently")
    tracking = _KerasLoopLog(script, call.epochs - 1)
    with tracking.profiler.running(Progress()):
        return _fit_with(tracking, keras_fit_method, model, call)


def _fit_with(
    callback: keras.callbacks.Callback, keras_fit_method: KerasFit, model: keras.Model, call: FitCall
) -> keras.callbacks.History:
    if not isinstance(call.callbacks, keras.callbacks.CallbackList):
        return keras_fit_method(model, **vars(call) | {"callbacks": [*call.callback_list, callback]})
    callback.set_model(model)
    call.callbacks.callbacks.append(callback)
    try:
        return keras_fit_method(model, **vars(call))
    finally:
        call.callbacks.callbacks.remove(callback)


class _KerasLoopLog(EpochLog):
    async_safe = True  # or Keras would wait for each step's results

    def __init__(self, script: ScriptRun, last_epoch: int) -> None:
        super().__init__(script)
        self.profiler = profiler_of(script.run)
        self._last_epoch = last_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step = self._script.step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.profiler.before_steps(Progress(self._first_step + batch))
        self._script.step = self._first_step + batch + self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        script = self._script
        run = script.run
        script.device.note_allocations(tf)
        loss = np.asarray(logs.get("loss", 0))
        if loss.dtype.kind == "f" and not np.isfinite(loss).all():
            fault = Fault("loss", self._first_step + 1, script.step)
            report_unexamined(run, fault, "a fit in Keras's own loop cannot be replayed")
        super().on_epoch_end(epoch, logs)
        run.recorder.log_metrics(script.step, {"time/total_s": run.cadence.ledger.metrics()["time/total_s"]})
        if epoch < self._last_epoch and not self.model.stop_training and run.cadence.is_out_of_time():
            self.model.stop_training = True
            script.note_time_is_up()
