"""Track a call of `fit` that only Keras's own loop can run."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.engine.postmortem.inquiry import Fault
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.divided import undividable
from orchestrator.workloads.script.fit.epoch_log import EpochLog
from orchestrator.workloads.script.fit.postmortem import report_unexamined
from orchestrator.workloads.script.session import ScriptRun

KerasFit = Callable[..., keras.callbacks.History]


def fit_in_keras(
    script: ScriptRun, keras_fit_method: KerasFit, model: keras.Model, call: FitCall, obstacle: str
) -> keras.callbacks.History:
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
    tracking = _KerasLoopLog(script)
    if isinstance(call.callbacks, keras.callbacks.CallbackList):
        tracking.set_model(model)
        call.callbacks.callbacks.append(tracking)
        try:
            return keras_fit_method(model, **vars(call))
        finally:
            call.callbacks.callbacks.remove(tracking)
    return keras_fit_method(model, **vars(call) | {"callbacks": [*call.callback_list, tracking]})


class _KerasLoopLog(EpochLog):
    async_safe = True  # or Keras would wait for each step's results

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step = self._script.step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._script.step = self._first_step + batch + self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._script.device.note_allocations(tf)
        loss = np.asarray(logs.get("loss", 0))
        if loss.dtype.kind == "f" and not np.isfinite(loss).all():
            fault = Fault("loss", self._first_step + 1, self._script.step)
            report_unexamined(self._script.run, fault, "a fit in Keras's own loop cannot be replayed")
        super().on_epoch_end(epoch, logs)
        self._script.run.recorder.log_metrics(
            self._script.step, {"time/total_s": self._script.run.cadence.ledger.metrics()["time/total_s"]}
        )
