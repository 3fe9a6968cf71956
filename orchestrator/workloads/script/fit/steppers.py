"""The steppers that stand in for a compiled model's `train_function` and `test_function`."""

from typing import Any, Self

import keras

from orchestrator.compat import keras_fit
from orchestrator.engine.stepper import Stepper, StepPlan
from orchestrator.engine.steps.keras_step import BatchLayout, KerasStep
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.random_counters import RandomCounters
from orchestrator.workloads.script.seeds import Seeds


class Steppers:
    """A compiled model's steppers. They outlast a call of `fit`, so that the next need not trace again."""

    def __init__(self, model: keras.Model, counters: RandomCounters, uses_fast_paths: bool) -> None:
        self.counters = counters
        self._model = model
        self._uses_fast_paths = uses_fast_paths
        self._made: dict[tuple[Any, str], Stepper[KerasStep]] = {}

    @classmethod
    def of(cls, model: keras.Model, seeds: Seeds, call_number: int, uses_fast_paths: bool) -> Self:
        """Return those that are kept on Keras's own training function, and dropped when Keras drops that."""
        model.make_train_function()
        kept = vars(model.train_function).setdefault("steppers", {})
        if uses_fast_paths not in kept:
            kept[uses_fast_paths] = cls(model, RandomCounters(seeds, lambda: call_number), uses_fast_paths)
        return kept[uses_fast_paths]

    def for_training(self, stream: Stream) -> Stepper[KerasStep]:
        return self._stepper(self._model.train_function, stream, trains=True)

    def for_validation(self, stream: Stream) -> Stepper[KerasStep]:
        self._model.make_test_function()
        stepper = self._stepper(self._model.test_function, stream, trains=False)
        stepper.plan = StepPlan(xla=stepper.step.asks_for_xla)
        return stepper

    def _stepper(self, function: Any, stream: Stream, trains: bool) -> Stepper[KerasStep]:
        """Return the stepper that stands in for Keras's `function`. A new function traces its step anew."""
        source = stream.source
        batch = stream.peek()
        # As in `fit`, the step is traced for the first batch's exact shapes. An older Keras takes those that
        # the data declares, which rounds otherwise, and which only the fast paths may depart from.
        shapes: tuple = tuple(part.shape for part in batch)
        if keras_fit.traces_once_for_all_shapes() and not self._uses_fast_paths:
            shapes = source.declared_shapes(batch)
        kinds = [(part.ndim, part.dtype) for part in batch]
        sizes = shapes if source.is_cheap else None
        key = (function, repr((source.structure, kinds, sizes, source.known_size)))
        if key not in self._made:
            layout = BatchLayout(source.structure, batch, shapes, source.known_size)
            step = KerasStep(self._model, trains, layout, self.counters, trains and self._uses_fast_paths)
            self._made[key] = Stepper(step)
        return self._made[key]
