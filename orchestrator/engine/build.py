"""Build the task, its models and optimizers, and the hooks that a config names."""

import contextlib
import fnmatch
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import layers_of
from orchestrator.config.checks import require
from orchestrator.config.schema import Config
from orchestrator.config.targets import COMMON_TASK_KEYS, TARGET
from orchestrator.config.user_code import import_object
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import Rows
from orchestrator.engine.callbacks.hooks import Hook
from orchestrator.engine.cudnn import masks_as_on_a_cpu
from orchestrator.engine.fast_paths.adam import fuse_adam
from orchestrator.engine.sharding.optimizers import for_replicas
from orchestrator.engine.steps.own_methods import use_model_methods
from orchestrator.errors import UserError, did_you_mean
from orchestrator.models.pretrained.model import EncoderSetup
from orchestrator.tasks.base import Task, TaskSetup, overrides
from orchestrator.tasks.gradients import trainable_variables
from orchestrator.tasks.inputs import input_shapes
from orchestrator.tasks.sums import Tensors
from orchestrator.tasks.table_inputs import adapt_models, one_hot_spans
from orchestrator.terminal import warn


@contextlib.contextmanager
def fresh_keras(config: Config) -> Iterator[None]:
    """Make a run's names, seeds and precision independent of what this process built before."""
    policy = keras.config.dtype_policy()
    keras.backend.clear_session(free_memory=False)
    keras.config.set_dtype_policy(config.trainer.precision)
    try:
        with masks_as_on_a_cpu():
            yield
    finally:
        keras.config.set_dtype_policy(policy)


def build_task(
    config: Config,
    preprocessor: Preprocessor,
    splits: Mapping[str, Rows],
    example: Tensors,
    strategy: Any,
    loads_preset: bool = True,
) -> Task:
    """Return the built task. Without `loads_preset`, a checkpoint must give an encoder's weights."""
    fields = preprocessor.fields
    # Imported before seeding: a module that draws random numbers does so only on its first import.
    task_type, model_type, optimizer_type = (
        import_object(section[TARGET]) for section in (config.task, config.model, config.optimizer)
    )
    keras.utils.set_random_seed(config.seed)
    task = _make_task(task_type, config.task)
    has_own_step = overrides(task, "train_step")
    if preprocessor.weight_column and not _applies_weights(type(task)):
        raise UserError(
            f"The task {type(task).__name__} does not apply data.weight.\nLeave that out. "
            "In a task of your own, use self.weighted(losses, batch), "
            "and set applies_weights = True in its class."
        )

    def make_model(**inferred: Any) -> keras.Model:
        sizes = [field.sizes[0] for field in fields.values() if field.kind == "tokens"]
        shapes = input_shapes(example, fields)
        inferred = {"input_shapes": shapes, "vocabulary_size": max(sizes, default=0), **inferred}
        inferred.setdefault("one_hot_spans", one_hot_spans(fields))
        if preprocessor.preset:
            per_token = any(field.kind == "tags" for field in fields.values())
            inferred["setup"] = EncoderSetup(
                preprocessor.preset, per_token, config.trainer.fast_paths, loads_preset
            )
        model = _call("model", model_type, _with_objects(config.model), inferred)
        if not isinstance(model, keras.Layer):
            found = f"{config.model[TARGET]} gave {type(model).__name__}"
            raise UserError(f"model.{TARGET} must give a Keras 3 model, and {found}.")
        return model

    def make_optimizer(**changes: Any) -> keras.Optimizer:
        optimizer = _call("optimizer", optimizer_type, _with_objects(config.optimizer) | changes)
        if strategy.num_replicas_in_sync == 1 and config.trainer.fast_paths:
            fuse_adam(optimizer)
        if config.trainer.precision == "mixed_float16" and not has_own_step:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        return optimizer

    task.fields = fields
    if preprocessor.preset and preprocessor.preset.tokenizer and config.trainer.fast_paths:
        task.suits_xla = False  # each batch has another number of tokens
    with strategy.scope():
        setup = TaskSetup(preprocessor, splits, example, make_model, make_optimizer)
        task.build(setup)
        _check(task, config, has_own_step)
        if strategy.num_replicas_in_sync > 1:
            for optimizer in task.optimizers.values():  # also those that the task has made itself
                for_replicas(optimizer)
        if overrides(task, "measure") and not all(model.built for model in task.models.values()):
            task.measure(example, tf.zeros([2], tf.int32), False)
        task.choose_scaling(setup)
        adapt_models(task, splits["train"])
        _freeze(task, config.trainer.freeze)
        use_model_methods(task, config.trainer.accumulate or 1)
        if not has_own_step and (variables := trainable_variables(task.models.values())):
            next(iter(task.optimizers.values())).build(variables)
    return task


def _make_task(task_type: Any, section: Mapping[str, Any]) -> Task:
    """Construct the task. The keys that every task has become attributes, unless it takes them itself."""
    named = inspect.signature(task_type).parameters
    common = {key: section[key] for key in COMMON_TASK_KEYS if key in section and key not in named}
    task = _call("task", task_type, {key: value for key, value in section.items() if key not in common})
    if not isinstance(task, Task):
        raise UserError(
            f"task.{TARGET} must be a subclass of orchestrator.Task, and {section[TARGET]} is not."
        )
    for key, value in common.items():
        if value is None:
            continue
        if key != "ignore_methods":
            require(value == "auto" or type(value) is bool, f"task.{key}", value, "auto, true or false")
        if key == "standardize" and not hasattr(task, key):
            require(value is not False, "task.standardize", "false", "true, unless the task is a regression")
        setattr(task, key, value)
    return task


def build_hooks(config: Config) -> list[Hook]:
    """Return the config's hooks. Each is a function, or an instance of a class that can be called."""
    hooks = []
    for entry in config.hooks:
        section = entry if isinstance(entry, dict) else {TARGET: entry}
        found = import_object(section[TARGET])
        is_class = inspect.isclass(found)
        if isinstance(found, keras.callbacks.Callback) or (
            is_class and issubclass(found, keras.callbacks.Callback)
        ):
            raise UserError(
                f"hooks: {section[TARGET]} is a Keras callback, and a hook is a function of one Evaluation.\n"
                "trainer.patience stops early, schedule=plateau lowers the rate, and checkpoints are always "
                "on. To keep the callback, pass it to fit in a script: python -m orchestrator run SCRIPT.py"
            )
        if not callable(found) or (is_class and "__call__" not in dir(found)):
            raise UserError(f"hooks: {section[TARGET]} must be a function, or a class with __call__.")
        if is_class:
            hooks.append(_call("hooks", found, section))
        else:
            hooks.append(functools.partial(found, **_arguments_in(section)))
    return hooks


def _call(
    section: str, target: Any, values: Mapping[str, Any], inferred: Mapping[str, Any] | None = None
) -> Any:
    """Call `target` with the config's arguments, and with the inferred ones that it names."""
    function = target
    if inspect.isclass(target):
        function = functools.partial(target.__init__, None)
    signature = inspect.signature(function)
    named = signature.parameters
    arguments = {name: value for name, value in (inferred or {}).items() if name in named}
    for name, value in _arguments_in(values).items():
        if value is not None or (name in named and name not in arguments):
            arguments[name] = value
    try:
        signature.bind(**arguments)
    except TypeError as error:
        given = ""
        if inferred:
            given = f" These are given to it if it names them: {', '.join(inferred)}."
        raise UserError(
            f"Cannot build {values[TARGET]}: {error}.\nSet its arguments as {section}.NAME=VALUE.{given}"
        ) from None
    return target(**arguments)


def _arguments_in(section: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if name != TARGET}


def _with_objects(section: Mapping[str, Any]) -> dict[str, Any]:
    """Build the arguments that have a `_target_` of their own, as Hydra does."""
    return {name: _built(value) for name, value in section.items()}


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return [_built(item) for item in value]
    if not isinstance(value, dict):
        return value
    if TARGET in value:
        return _call("model", import_object(value[TARGET]), _with_objects(value))
    return _with_objects(value)


def _applies_weights(task_type: type) -> bool:
    """Return whether the task applies sample weights. A subclass with its own loss must say so again."""
    deciding = {"applies_weights", "measure", "train_step"}
    owner = next(each for each in task_type.__mro__ if deciding & vars(each).keys())
    return bool(vars(owner).get("applies_weights"))


def _check(task: Task, config: Config, has_own_step: bool) -> None:
    name = type(task).__name__
    if not getattr(task, "models", None) or not getattr(task, "optimizers", None):
        raise UserError(f"{name}.build must set self.models and self.optimizers, each a dict by name.")
    if not has_own_step and len(task.optimizers) > 1:
        raise UserError(f"{name} has several optimizers, so it needs a train_step of its own.")
    if has_own_step and (config.trainer.accumulate or 1) > 1:
        raise UserError(
            f"trainer.accumulate cannot divide the train_step of {name}.\nLower trainer.batch_size instead."
        )
    if has_own_step and config.trainer.precision == "mixed_float16":
        warn(
            f"{name} has its own train_step, so scaling the loss is up to it.\n"
            "Use keras.optimizers.LossScaleOptimizer."
        )


def _freeze(task: Task, patterns: Sequence[str]) -> None:
    """Freeze the layers that match, by their Keras names or by the attributes that hold them."""
    if not patterns:
        return
    named = list(task.models.items())
    for layer in layers_of(*task.models.values()):
        public = ((name, value) for name, value in vars(layer).items() if name[0] != "_")
        named += [(layer.name, layer), *(pair for pair in public if isinstance(pair[1], keras.Layer))]
    for pattern in patterns:
        layers = [layer for name, layer in named if fnmatch.fnmatchcase(name, pattern)]
        if not layers:
            raise UserError(
                f"trainer.freeze: no layer is named {pattern}. {did_you_mean(pattern, dict(named))}"
            )
        for layer in layers:
            layer.trainable = False
