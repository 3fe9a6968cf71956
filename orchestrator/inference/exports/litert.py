"""LiteRT, once called TensorFlow Lite, with its built-in operations only: what every device can run."""

import importlib.util
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.data.fields import Batch, row_count
from orchestrator.errors import UserError
from orchestrator.inference.exports.format import ExportFormat, NotConvertible, Written
from orchestrator.inference.outputs import joined
from orchestrator.inference.runtime import Options, cause_of, typed_inputs
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.runtime.devices.quiet import import_tensorflow

if TYPE_CHECKING:
    from orchestrator.inference.reference import ReferenceModel

_USAGE = """\
With LiteRT alone, on the arrays below{rows}:

    from ai_edge_litert.interpreter import Interpreter
    Interpreter("MODEL_FOLDER/model.tflite").get_signature_runner()(**arrays)"""


class LiteRtInterpreter:
    """A `.tflite` file in LiteRT's own interpreter, or in TensorFlow's copy where that is not installed."""

    def __init__(self, path: Path, provider: str | None = None) -> None:
        interpreter, self.description = _interpreter()
        try:
            with hidden_messages(), warnings.catch_warnings(action="ignore"):
                # Not by its path: Windows could not rename the folder of a mapped file.
                self._runner = interpreter(model_content=path.read_bytes()).get_signature_runner()
        except (ValueError, RuntimeError) as error:
            raise UserError(f"LiteRT cannot open {path.name}: {cause_of(error)}.") from None
        inputs = self._runner.get_input_details()
        self.options: Options = {}  # the run's are built in
        self.output_names = list(self._runner.get_output_details())
        self._types = {name: each["dtype"] for name, each in inputs.items()}
        self.takes_one_row = all(each["shape_signature"][0] == 1 for each in inputs.values())

    def run(self, batch: Batch, options: Options) -> Batch:
        inputs = typed_inputs(batch, self._types)
        rows = row_count(inputs)
        size = 1 if self.takes_one_row else rows
        parts = []
        with hidden_messages():
            for start in range(0, rows, size):
                arrays = {
                    name: np.ascontiguousarray(each[start : start + size]) for name, each in inputs.items()
                }
                parts.append(self._runner(**arrays))
        return joined(parts)


def _interpreter() -> tuple[Any, str]:
    if importlib.util.find_spec("ai_edge_litert"):
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter, "LiteRT"
    if not importlib.util.find_spec("tensorflow"):
        raise UserError("A LiteRT export needs an interpreter: pip install ai-edge-litert")
    return import_tensorflow().lite.Interpreter, "TensorFlow's LiteRT interpreter"


def _write(reference: "ReferenceModel", path: Path) -> Written:
    try:
        content = _convert(reference, rows=None)
    except NotConvertible:
        content = _convert(reference, rows=1)
    path.write_bytes(content)
    interpreter = LiteRtInterpreter(path)
    limit = ", one row at a time" if interpreter.takes_one_row else ""
    return Written(lambda batch: interpreter.run(batch, {}), _USAGE.format(rows=limit))


def _convert(reference: "ReferenceModel", rows: int | None) -> bytes:
    import tensorflow as tf

    from orchestrator.inference.exports.rewrites import loops_over_one_row, new_axes_as_expand_dims

    graph = reference.graph
    specs = {
        name: tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype, name)
        for name, spec in graph.input_specs.items()
    }
    rewrites = [new_axes_as_expand_dims]
    if rows == 1:
        rewrites.append(loops_over_one_row)
    stored = graph.function("predict", *rewrites)
    function = tf.function(lambda batch: stored(batch, graph.options), autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function(specs)], stored
    )
    try:
        return bytes(converter.convert())
    except Exception as error:  # the converter's own class is private
        cause = cause_of(error)
        if lacking := sorted(set(re.findall(r"error: 'tf\.(\w+)' op", str(error)))):
            cause = f"LiteRT has no built-in form of {', '.join(lacking)} as it is used here"
        raise NotConvertible(cause) from None


LITERT = ExportFormat("litert", "model.tflite", _write, LiteRtInterpreter, libraries=["ai-edge-litert>=2"])
