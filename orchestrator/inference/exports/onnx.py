"""ONNX: converted by tf2onnx, and run by onnxruntime without TensorFlow."""

import contextlib
import importlib.util
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.compat.export_patches import onnx_optimizers_unguarded
from orchestrator.data.fields import Batch
from orchestrator.errors import UserError
from orchestrator.inference.exports.format import ExportFormat, NotConvertible, Written
from orchestrator.inference.runtime import Options, cause_of, typed_inputs
from orchestrator.terminal import note

if TYPE_CHECKING:
    from orchestrator.inference.reference import ReferenceModel

OPSET = 17
_LARGE_WEIGHT = 50_000  # values
_SUFFIX = "ExecutionProvider"
_CPU = "CPUExecutionProvider"
_DIRECTML = "DmlExecutionProvider"
_PACKAGES = {_DIRECTML: "onnxruntime-directml", "CUDAExecutionProvider": "onnxruntime-gpu"}
_OPTIONS_KEY = "options"  # in the model's metadata: their defaults, as JSON
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_USAGE = """\
With onnxruntime alone, on the arrays below:

    onnxruntime.InferenceSession("MODEL_FOLDER/model.onnx").run(None, arrays)"""


class OnnxSession:
    """An ONNX file on one provider, which onnxruntime may not exchange for the CPU.

    Raises:
        UserError: The provider is absent, does not start, or takes no part of the model.
    """

    def __init__(self, path: Path, provider: str | None = None) -> None:
        onnxruntime = _import_onnxruntime()
        if provider is None:
            provider = _CPU
        provider = _full_name(provider, onnxruntime.get_available_providers())
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4  # errors arrive as exceptions
        settings.enable_mem_pattern = provider != _DIRECTML  # which does not support it
        if provider != _CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = onnxruntime.InferenceSession(path, settings, [provider], enable_fallback=0)
        except Exception as error:  # onnxruntime's errors have no common base
            raise UserError(
                f"onnxruntime cannot open {path.name} on {provider}: {cause_of(error)}."
            ) from None
        if provider != _CPU:
            _require_in_use(self._session, provider)
        self.description = f"onnxruntime's {provider}"
        self.options = json.loads(self._session.get_modelmeta().custom_metadata_map.get(_OPTIONS_KEY, "{}"))
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._types = {each.name: _numpy_type(each) for each in self._session.get_inputs()}

    def run(self, batch: Batch, options: Options) -> Batch:
        inputs = typed_inputs(batch, self._types) | _scalars(options)
        return dict(zip(self.output_names, self._session.run(None, inputs), strict=True))


def _import_onnxruntime() -> Any:
    # Its official builds report their use to Microsoft, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _require("onnxruntime")
    import onnxruntime

    return onnxruntime


def _require(*modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            raise UserError(f"ONNX needs {module}, from the extra onnx: pip install '.[onnx]'")


def _full_name(provider: str, available: list[str]) -> str:
    """Return the name of an available provider. `cuda` stands for `CUDAExecutionProvider`."""
    short = provider.casefold().removesuffix(_SUFFIX.casefold()).replace("directml", "dml")
    by_short = {name.removesuffix(_SUFFIX).casefold(): name for name in (*_PACKAGES, *available)}
    found = by_short.get(short, provider)
    if found not in available:
        fix = ""
        if found in _PACKAGES:
            fix = f" For {found}, install {_PACKAGES[found]} in place of onnxruntime."
        raise UserError(f"This onnxruntime has no provider {provider}.\nIt has {', '.join(available)}.{fix}")
    return found


def _require_in_use(session: Any, provider: str) -> None:
    """Refuse an idle provider. onnxruntime silently leaves to the CPU whatever it cannot start or run."""
    if provider not in session.get_providers():
        raise UserError(
            f"{provider} did not start.\nCheck its driver and libraries, or leave --provider out."
        )
    nodes = Counter[str]()
    for part in session.get_provider_graph_assignment_info():
        nodes[part.ep_name] += len(part.get_nodes())
    if not nodes[provider]:
        raise UserError(
            f"{provider} can run no operation of this model.\nLeave --provider out to use the CPU."
        )
    if nodes[_CPU]:
        note(f"{provider} leaves {nodes[_CPU]:,} of the model's {nodes.total():,} operations to the CPU.")


def _numpy_type(argument: Any) -> str:
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    return str(_NUMPY_NAMES.get(name, name))


def _scalars(options: Options) -> Batch:
    return {
        name: np.array(value, np.int32 if isinstance(value, int) else np.float32)
        for name, value in options.items()
    }


def _write(reference: "ReferenceModel", path: Path) -> Written:
    import onnx
    import tensorflow as tf

    from orchestrator.inference.exports.rewrites import erfc_as_erf

    graph = reference.graph
    defaults = _scalars(graph.options)
    # The converter holds dozens of copies of each constant, so large weights pass through it as inputs.
    stored, weights = graph.predict_given_weights(_LARGE_WEIGHT, erfc_as_erf)
    signature = [graph.input_specs]
    for arrays in (defaults, weights):
        signature.append({name: tf.TensorSpec(each.shape, each.dtype, name) for name, each in arrays.items()})
    function = tf.function(lambda batch, options, weights: stored(batch, options, weights), autograph=False)
    model = _converted(function, signature)
    # tf2onnx only logs an operation that it cannot convert, and leaves it under TensorFlow's name.
    if left := {node.op_type for node in _nodes(model.graph) if not onnx.defs.has(node.op_type, node.domain)}:
        raise NotConvertible(f"tf2onnx cannot convert {', '.join(sorted(left))}")
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights[each.name], each.name))
    # An input that has an initializer is optional.
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in defaults.items()
    )
    classes = json.dumps(reference.preprocessor.classes, ensure_ascii=False)
    onnx.helper.set_model_props(model, {_OPTIONS_KEY: json.dumps(graph.options), "classes": classes})
    path.write_bytes(model.SerializeToString())
    del model
    try:
        session = OnnxSession(path)
    except UserError as error:
        raise NotConvertible(cause_of(error)) from None
    return Written(lambda batch: session.run(batch, {}), _USAGE)


def _converted(function: Any, signature: list[Any]) -> Any:
    """Convert the function. Guarding against a failure of an optimizer is slow, so only a second try does."""
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with contextlib.suppress(Exception), onnx_optimizers_unguarded():
        return tf2onnx.convert.from_function(function, signature, opset=OPSET)[0]
    return tf2onnx.convert.from_function(function, signature, opset=OPSET)[0]


def _nodes(graph: Any) -> Iterator[Any]:
    """Yield every node, also those in loops and branches."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


ONNX = ExportFormat(
    "onnx",
    "model.onnx",
    _write,
    OnnxSession,
    libraries=["onnxruntime>=1.24"],
    has_providers=True,
    require_converter=lambda: _require("tf2onnx", "onnx", "onnxruntime"),
)
