"""What `orchestrator.load` gives for an ONNX or LiteRT export. This imports no TensorFlow."""

from pathlib import Path
from typing import Any, NoReturn

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError
from orchestrator.inference.exports.format import OpenedFile
from orchestrator.inference.model_files import DATA, PREPROCESSOR, parts_in, read_manifest
from orchestrator.inference.predictor import Predictor


class ConvertedModel(Predictor):
    """It predicts as its run does. All else needs the run's graph, which it does not have."""

    def __init__(self, folder: Path, runtime: OpenedFile) -> None:
        manifest, parts = read_manifest(folder), parts_in(folder.resolve() / DATA)
        super().__init__(parts, Preprocessor.load(parts[PREPROCESSOR]), runtime, manifest["batch_size"])
        self.run_id, self.name, self.step = manifest["run_id"], folder.resolve().name, manifest["step"]
        self.description = f"the weights of {self.name}, from step {self.step:,}, with {runtime.description}"

    def evaluate(self, data: Any = None) -> NoReturn:
        self._refuse("be evaluated")

    def export(self, folder: Any, format: Any = None, check_on: Any = None) -> NoReturn:
        self._refuse("be exported again")

    def keras_model(self, name: str | None = None) -> NoReturn:
        self._refuse("give a Keras model")

    def _refuse(self, use: str) -> NoReturn:
        raise UserError(
            f"{self.name} holds a converted model, which predicts but cannot {use}.\n"
            f"Name its run, {self.run_id[:12]}, or an export with --format savedmodel."
        )
