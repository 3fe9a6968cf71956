"""Where a preset's files come from: a folder, Hugging Face's hub, or Kaggle for keras-hub's own names."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from orchestrator.compat.keras_hub_presets import kaggle_handles
from orchestrator.data.read.formats.data_file import LFS_POINTER
from orchestrator.data.read.sources.files import File
from orchestrator.data.read.sources.fingerprint import file_digest
from orchestrator.errors import UserError, did_you_mean
from orchestrator.terminal import warn

CONFIG = "config.json"
_HUB = "hf://"
_LIBRARIES = ("keras_hub", "huggingface_hub", "tokenizers", "safetensors")
_FORMS = "Give hf://OWNER/NAME, a folder, or the name of a keras-hub preset."


class PresetFiles:
    """A preset's files, in the folder `name` unless a subclass fetches them from elsewhere.

    Only those asked for are read, and `hashes` keeps their SHA-256.
    """

    revision: str | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.hashes: dict[str, str] = {}

    def find(self, file: str) -> Path | None:
        """Return a local path, or None if the preset has no such file."""
        # Files name one another, and must not lead out of the preset.
        if {"..", ""} & set(re.split(r"[/\\]", file)):
            return None
        path = self._locate(file)
        if path:
            status = path.stat()
            self.hashes[file] = _sha256(path, status.st_size, status.st_ctime_ns)
        return path

    def require(self, file: str) -> Path:
        if not (path := self.find(file)):
            raise UserError(f"model.preset={self.name} has no {file}.")
        return path

    def settings(self, file: str, required: bool = False) -> Any:
        """Return the content of a JSON file, which is empty if there is none."""
        path = self.require(file) if required else self.find(file)
        if not path:
            return {}
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} of {self.name} is not valid JSON: {error}.") from None

    def _locate(self, file: str) -> Path | None:
        path = Path(self.name).expanduser() / file
        if path.is_file():
            return path
        return None


def open_files(name: str, revision: str | None = None) -> PresetFiles:
    """Return the files of the preset `name`. Raise `UserError` if there is none, or a library is missing."""
    require_libraries(*_LIBRARIES)
    if name.startswith(_HUB):
        return _HubFiles(name, revision)
    if revision:
        raise UserError(f"model.revision={revision} applies only to a model.preset that starts with {_HUB}.")
    if Path(name).expanduser().is_dir():
        return PresetFiles(name)
    handles = kaggle_handles()
    if name in handles:
        return _KaggleFiles(name, handles[name])
    hint = did_you_mean(name, handles)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        hint = f"For a model on Hugging Face, write model.preset={_HUB}{name}"
    elif not hint.startswith("Did"):
        hint = _FORMS
    raise UserError(f"model.preset={name} is neither a folder nor a keras-hub preset. {hint}")


def require_libraries(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"A pretrained model needs {module}, of the extra pretrained: pip install '.[pretrained]'"
            )


class _HubFiles(PresetFiles):
    """Files on Hugging Face. The cache comes first, so the hub is asked only what that does not know."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub
        import huggingface_hub.errors
        import huggingface_hub.utils

        super().__init__(name)
        self._hub = hub
        self._repository = name.removeprefix(_HUB).strip("/")
        self._is_offline = hub.is_offline_mode()
        self._listing: set[str] | None = None  # all the files of the revision, where that is known
        self.revision = revision
        config = self._locate(CONFIG)
        if not config and self._is_offline:
            raise self._not_cached(CONFIG)
        if not config:
            raise UserError(f"{name} has no {CONFIG}.")
        self.revision = config.parent.name  # the commit
        self._listing = self._cached_listing()

    def require(self, file: str) -> Path:
        if not self.find(file) and self._is_offline and self._listing is None:
            raise self._not_cached(file)
        return super().require(file)

    def _locate(self, file: str) -> Path | None:
        hub = self._hub
        errors = self._hub.errors
        try:
            cached = hub.try_to_load_from_cache(self._repository, file, revision=self.revision)
            if cached is not None:  # a path, or a mark that the hub has no such file
                if isinstance(cached, str):
                    return Path(cached)
                return None
            if self._listing is None and file != CONFIG and not self._is_offline:
                # This caches the list. Some mirrors answer for a missing file as for a forbidden one.
                with hub.utils.disable_progress_bars():
                    hub.snapshot_download(self._repository, revision=self.revision, allow_patterns=CONFIG)
                self._listing = self._cached_listing()
            if self._listing is not None and file not in self._listing:
                return None
            if not self._is_offline:
                return self._download(file)
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.HfHubHTTPError) as error:
            raise self._refusal(error) from None
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise self._refusal(error.__cause__) from None
            self._is_offline = True
        if self._listing is not None:
            raise self._not_cached(file)
        if file == "modules.json":
            warn(
                f"the cache does not tell whether {self.name} has a pooling and a length of its own "
                f"({file}), so it gets the usual ones. Run once with the hub in reach to be sure."
            )
        return None

    def _cached_listing(self) -> set[str] | None:
        try:
            tree = self._hub.get_cached_repo_tree(self._repository, revision=self.revision)
        except self._hub.errors.CachedRepoTreeNotFoundError:
            return None
        return {entry.path for entry in tree}

    def _download(self, file: str) -> Path:
        from orchestrator.data.presets.download_bar import DownloadBar

        return Path(
            self._hub.hf_hub_download(self._repository, file, revision=self.revision, tqdm_class=DownloadBar)
        )

    def _refusal(self, error: Exception) -> UserError:
        errors = self._hub.errors
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if isinstance(error, errors.RevisionNotFoundError):
            return UserError(f"{self.name} has no revision {self.revision}. Check model.revision.")
        if status in (401, 403, 404):
            return UserError(
                f"Hugging Face has no model {self._repository} that you may read. "
                "Check model.preset, and for a private or gated model set HF_TOKEN."
            )
        return UserError(f"Hugging Face answered {status} for {self._repository}. Try again later.")

    def _not_cached(self, file: str) -> UserError:
        cause = "HF_HUB_OFFLINE is set" if self._hub.is_offline_mode() else "the hub cannot be reached"
        return UserError(f"{file} of {self.name} is not in Hugging Face's cache, and {cause}.")


class _KaggleFiles(PresetFiles):
    """Files on Kaggle. The handle ends in a version, so kagglehub's cache answers without the network."""

    def __init__(self, name: str, handle: str) -> None:
        super().__init__(name)
        self._handle = handle

    def _locate(self, file: str) -> Path | None:
        import kagglehub

        try:
            return Path(kagglehub.model_download(self._handle, file))
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise UserError(f"Cannot fetch {file} of {self.name} from Kaggle: {cause}") from None


@functools.lru_cache(maxsize=64)
def _sha256(path: Path, _size: int, _changed: int) -> str:
    digest = file_digest(File(path, str(path)))
    with path.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer. Run git lfs pull in its repository.")
    return digest
