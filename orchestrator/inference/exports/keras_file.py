"""Keras's own `.keras` file: the layers and their weights, to train on or to take apart."""

import functools
import json
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.compat.export_patches import calls_replaced
from orchestrator.credentials.detection import masker
from orchestrator.data.fields import Batch
from orchestrator.files import whole_file
from orchestrator.inference.exports.format import ExportFormat, NotConvertible, Written
from orchestrator.redaction import map_texts

if TYPE_CHECKING:
    from orchestrator.inference.reference import ReferenceModel

_CONFIG = "config.json"  # within a .keras file
_USAGE = """\
With Keras{needs}:

{lines}

A Keras model is the network alone, as in training. It takes images from 0 to 1 unless it scales them itself,
and numbers followed by one-hot categories in one array. The built-in models give logits or standardised
numbers. The arrays below are those before and after these steps."""


def _write(reference: "ReferenceModel", path: Path) -> Written:
    """Write the task's first model to `path`, and any other that its `predict` calls beside it."""
    from orchestrator.inference.exports.keras_layers import own_classes, with_inputs
    from orchestrator.inference.live_task import live_task, predict_eagerly

    task = live_task(reference)
    calls: dict[str, Any] = {}  # the first inputs of each model

    def recorded(name: str, call: Callable, inputs: Any, **options: Any) -> Any:
        calls.setdefault(name, inputs)
        return call(inputs, **options)

    spies = {name: functools.partial(recorded, name, model.call) for name, model in task.models.items()}
    with calls_replaced(task.models, spies):
        predict_eagerly(task, reference, next(reference.sample()))
    if not calls:
        raise NotConvertible(
            "its task predicts by calling parts of the model in turn, as decoding does, and a .keras file "
            "holds one call. In Python, load(RUN).keras_model() gives the model"
        )
    has_text = any(field.ragged for field in reference.preprocessor.fields.values())
    loaded: dict[str, Any] = {}
    imports: set[str] = set()
    lines = []
    for name, inputs in calls.items():
        file = path.with_name(f"{name}.keras") if loaded else path
        model = with_inputs(task.models[name], inputs, has_text)
        classes = own_classes(model)
        loaded[name] = _saved_and_loaded(model, file, classes)
        imports |= {f"from {each.__module__} import {each.__name__}" for each in classes.values()}
        lines.append(_loading_call(file, classes))

    def run(batch: Batch) -> Batch:
        with calls_replaced(task.models, loaded):
            return predict_eagerly(task, reference, batch)

    needs = " alone"
    if imports:
        needs = ", and FOLDER/code and MODEL_FOLDER/data/code on Python's path"
    text = "\n".join(f"    {line}" for line in [*sorted(imports), *lines])
    return Written(run, _USAGE.format(needs=needs, lines=text))


def _loading_call(file: Path, classes: dict[str, type]) -> str:
    arguments = f'"MODEL_FOLDER/{file.name}"'
    if classes:
        named = ", ".join(f'"{key}": {each.__name__}' for key, each in classes.items())
        arguments += f", {{{named}}}"
    return f"keras.saving.load_model({arguments})"


def _saved_and_loaded(model: Any, file: Path, classes: dict[str, type]) -> Any:
    import keras

    try:
        with warnings.catch_warnings(action="ignore"):
            keras.saving.save_model(model, file)
            _remove_secrets(file)
            # Not in safe mode: a Lambda layer in it is the code that has just been run.
            return keras.saving.load_model(file, classes, compile=False, safe_mode=False)
    except (NotImplementedError, TypeError, ValueError) as error:
        if not classes:
            raise
        raise NotConvertible(
            f"Keras cannot save and load {', '.join(classes)}. Each needs a get_config() that gives "
            "the arguments of its constructor"
        ) from error


def _remove_secrets(file: Path) -> None:
    """Mask the secrets among the arguments of the layers' constructors, which Keras has written."""
    with zipfile.ZipFile(file) as saved:
        config = json.loads(saved.read(_CONFIG))
        cleaned = map_texts(config, masker())
        if json.dumps(cleaned) == json.dumps(config):
            return
        with whole_file(file) as unfinished, zipfile.ZipFile(unfinished, "w") as rewritten:
            for name in saved.namelist():
                rewritten.writestr(name, json.dumps(cleaned) if name == _CONFIG else saved.read(name))


KERAS = ExportFormat("keras", "model.keras", _write)
