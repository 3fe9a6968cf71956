"""What `fit` does with its validation data."""

from collections.abc import Callable
from typing import Any

import keras

from orchestrator.compat import keras_fit
from orchestrator.engine.feeder import Feeder
from orchestrator.engine.progress import UNKNOWN_STEPS, Progress
from orchestrator.engine.stepper import Stepper
from orchestrator.runs.open_run import OpenRun
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from orchestrator.workloads.script.fit.scored_rows import StreamedTargets
from orchestrator.workloads.script.fit.stream import Stream


class FitValidation:
    """Runs `test_step` over the stream, with Keras's hooks. `get_stepper` is called once there is a batch."""

    def __init__(
        self,
        run: OpenRun,
        model: keras.Model,
        stream: Stream,
        callbacks: KerasCallbacks,
        get_stepper: Callable[[], Stepper],
    ) -> None:
        self.stream = stream
        self._run = run
        self._model = model
        self._callbacks = callbacks
        self._get_stepper = get_stepper
        self._is_first_pass = True

    def evaluate(self) -> dict[str, Any]:
        model = self._model
        callbacks = self._callbacks
        stream = self.stream
        model.stop_evaluating = False
        callbacks.all.on_test_begin()
        model.reset_metrics()
        callbacks.find_batch_hooks()
        # `fit` looks at `stop_evaluating` after each batch.
        stream.has_hooks = bool(callbacks.with_test_batch_hooks or model.stop_evaluating)
        stream.begin_epoch()
        targets = None
        if self._is_first_pass and not stream.source.is_cheap:
            targets = StreamedTargets(stream.source.structure)
        self._is_first_pass = False
        last_logs = {}
        if stream.next_item is None:
            callbacks.all.on_test_batch_begin(0)
        else:
            last_logs = self._run_batches(targets)
        logs = keras_fit.pythonify_logs(keras_fit.epoch_logs(model, last_logs))
        if targets:
            targets.tag(self._run.recorder)
        callbacks.all.on_test_end(logs)
        return dict(logs)

    def _run_batches(self, targets: StreamedTargets | None) -> Any:
        """Return the logs of the last step."""
        stream = self.stream
        hooks = self._callbacks.all
        stepper = self._get_stepper()
        stepper.limit_blocks(stream.most_steps)
        progress = Progress(total_steps=UNKNOWN_STEPS)
        is_over = False
        with Feeder(stream, stepper, lambda *_: stepper.capacity) as feeder:
            while not is_over:
                if stream.has_hooks and progress.step % stream.steps_per_execution == 0:
                    hooks.on_test_batch_begin(progress.step)
                steps = feeder.take(progress)
                if not stepper.is_compiled(steps):
                    with self._run.cadence.ledger.phase("compile"):
                        stepper.trace(steps)()
                stepper.run(steps, progress)
                if targets:
                    targets.add(steps.block)
                is_over = stream.is_over_at(steps.block)
                if stream.has_hooks and (is_over or progress.step % stream.steps_per_execution == 0):
                    hooks.on_test_batch_end(stream.execution_end(progress.step) - 1, stepper.logs)
                    if self._model.stop_evaluating:
                        return stepper.logs
        if stream.has_hooks and stream.has_run_out:
            hooks.on_test_batch_begin(stream.execution_end(progress.step))
        return stepper.logs
