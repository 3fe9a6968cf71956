"""A config's data, prepared as its run needs it. This imports no TensorFlow."""

from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.data.dataset import Dataset
from orchestrator.data.prepare import prepare
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.errors import UserError
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.tracking.artifacts import fetch_required
from orchestrator.tracking.lookup import RunInfo, find_trained_run
from orchestrator.tracking.store import Store

_KERAS_FILES = (".keras", ".h5")


def prepare_for(config: Config, store: Store, stored: Path | None = None) -> Dataset:
    """`stored` is the preprocessor's folder in a run that is being continued."""
    if not stored and isinstance(source := weights_source(config, store), RunInfo):
        stored = fetch_required(store, source, PREPROCESSOR)
    preprocessor = Preprocessor.load(stored) if stored else None
    return prepare(config.data, ray_address=config.ray.address, preprocessor=preprocessor)


def weights_source(config: Config, store: Store) -> RunInfo | Path | None:
    if config.init_from is None:
        return None
    if not config.init_from.endswith(_KERAS_FILES):
        return find_trained_run(store, config.init_from)
    file = Path(config.init_from).expanduser()
    if not file.is_file():
        raise UserError(f"init_from: there is no file {file}.")
    return file
