"""The arguments of one call of `fit`, and whether the engine can take it."""

import threading
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat import keras_fit
from orchestrator.workloads.script.fit.callback_reach import replaces_train_function

# The engine does the work of these itself, and would pass over a model's own version.
_REPLACED_METHODS = ("make_train_function", "make_test_function", "evaluate")
_REPLACED_FUNCTIONS = ("train_function", "test_function")
_COUNTS = ("epochs", "initial_epoch", "batch_size", "steps_per_epoch", "validation_steps")


@dataclass(frozen=True)
class FitCall:
    x: Any = None
    y: Any = None
    batch_size: int | None = None
    epochs: int = 1
    verbose: Any = "auto"
    callbacks: Any = None
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: Any = True
    class_weight: Any = None
    sample_weight: Any = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: Any = 1

    def __post_init__(self) -> None:
        for name in _COUNTS:  # which may be tensors, as from `Dataset.cardinality`
            if getattr(self, name) is not None:
                object.__setattr__(self, name, int(getattr(self, name)))

    def obstacle(self, model: keras.Model) -> str | None:
        """Say why only Keras's own `fit` can run this call, if that shows before the data is opened."""
        own = [name for name in _REPLACED_METHODS if _is_overridden(model, name)]
        own += [name for name in _REPLACED_FUNCTIONS if _is_own_function(getattr(model, name, None))]
        own = [name for name in own if self.validates or "train" in name]
        recompiling = [
            type(each).__name__ for each in self.callback_list if replaces_train_function(each, model)
        ]
        missing = keras_fit.missing_internals(self.callback_list)
        strategy = keras_fit.strategy_of(model)
        causes = {
            f"Keras runs on {keras.backend.backend()}": keras.backend.backend() != "tensorflow",
            str(missing): missing,
            "the model runs eagerly": model.run_eagerly or tf.config.functions_run_eagerly(),
            "the model has another distribution strategy than MirroredStrategy": strategy
            and not isinstance(strategy, tf.distribute.MirroredStrategy),
            "it is called in the scope of another strategy than the model's": tf.distribute.has_strategy()
            and tf.distribute.get_strategy() is not strategy,
            "the model has both a distribution strategy and jit_compile": strategy and model.jit_compile,
            f"the model has its own {' and '.join(own)}": own,
            f"{' and '.join(recompiling)} compiles the model again": recompiling,
            "its callbacks are a CallbackList": isinstance(self.callbacks, keras.callbacks.CallbackList),
            "it is called on another thread": threading.current_thread() is not threading.main_thread(),
            "keras.config limits its epochs": keras.config.max_epochs() or keras.config.max_steps_per_epoch(),
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    @property
    def validates(self) -> bool:
        return self.validation_data is not None or bool(self.validation_split)

    @property
    def callback_list(self) -> list[Any]:
        if isinstance(self.callbacks, keras.callbacks.CallbackList):
            return list(self.callbacks.callbacks)
        return keras.tree.flatten(self.callbacks or [])

    def training_and_validation(self) -> tuple[tuple, tuple | None]:
        """Return each as `(x, y, sample_weight)`. Unlike Keras's own split, this one copies no array."""
        arrays = self.x, self.y, self.sample_weight
        if self.validation_data is not None:
            return arrays, keras.utils.unpack_x_y_sample_weight(self.validation_data)
        if not self.validation_split:
            return arrays, None
        return keras_fit.split_off_validation(arrays, self.validation_split)


def _is_overridden(model: keras.Model, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def _is_own_function(function: Any) -> bool:
    return function is not None and not keras_fit.is_made_by_keras(function)
