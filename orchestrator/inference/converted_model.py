"""What `orchestrator.load` gives for an ONNX or LiteRT export. This imports no TensorFlow."""

from pathlib import Path
from typing import Any, NoReturn

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError
from orchestrator.inference.exports.format import ExportFormat
from orchestrator.inference.member import Member
from orchestrator.inference.model_files import (
    DATA,
    PREPROCESSOR,
    member_folders,
    parts_in,
    read_manifest,
    require_files,
)
from orchestrator.inference.predictor import Predictor


class ConvertedModel(Predictor):
    """It predicts as its run does. All else needs the run's graph, which it does not have."""

    def __init__(self, folder: Path, kind: ExportFormat, provider: str | None) -> None:
        assert kind.open
        members = []
        for own in member_folders(folder):
            require_files(own, kind.file, f"{DATA}/{PREPROCESSOR}")
            manifest = read_manifest(own)
            parts = parts_in(own.resolve() / DATA)
            preprocessor = Preprocessor.load(parts[PREPROCESSOR])
            runtime = kind.open(own / kind.file, provider)
            members.append(
                Member(str(own), manifest["step"], parts, preprocessor, runtime, manifest["batch_size"])
            )
        super().__init__(read_manifest(folder)["run_id"], folder.resolve().name, members, "the weights")
        self.description += f", with {runtime.description}"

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
