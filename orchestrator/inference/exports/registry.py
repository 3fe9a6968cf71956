"""The formats of `export`, by name."""

from orchestrator.errors import UserError
from orchestrator.inference.exports.format import ExportFormat
from orchestrator.inference.exports.keras_file import KERAS
from orchestrator.inference.exports.litert import LITERT
from orchestrator.inference.exports.onnx import ONNX
from orchestrator.inference.exports.savedmodel import SAVEDMODEL

FORMATS = {kind.name: kind for kind in (SAVEDMODEL, KERAS, ONNX, LITERT)}
DEFAULT_FORMAT = SAVEDMODEL.name


def find_format(name: str) -> ExportFormat:
    if name not in FORMATS:
        raise UserError(f"There is no export format {name}.\nChoose from: {', '.join(FORMATS)}.")
    return FORMATS[name]
