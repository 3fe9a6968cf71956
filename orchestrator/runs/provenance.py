"""What a run records about itself before it trains."""

import functools
import importlib.metadata
import json
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.identity import Identity, modules_of
from orchestrator.config.schema import Config
from orchestrator.credentials.stored_files import stored_modules
from orchestrator.files import whole_folder
from orchestrator.inference.model_files import CODE
from orchestrator.redaction import override_without_secrets, redact
from orchestrator.runs.next_commands import next_commands
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.logged_model import FOLDER as MODEL
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.store import Store


def identity_tags(identity: Identity) -> dict[str, str]:
    return {
        tags.SETTINGS_HASH: identity.settings,
        tags.LENGTH: identity.length,
        tags.DATA_FINGERPRINT: identity.data,
        tags.CODE_HASH: identity.code,
    } | ({tags.PRESET_HASH: identity.preset} if identity.preset else {})


def origin_tags(overrides: Sequence[str]) -> dict[str, Any]:
    versions = {f"{tags.VERSION_PREFIX}{name}": version for name, version in library_versions().items()}
    commit = _git("rev-parse", "HEAD")
    changes = _git("status", "--porcelain", "--untracked-files=no") if commit else None
    shown = [override_without_secrets(text) for text in overrides]
    return {
        tags.OVERRIDES: json.dumps(shown, ensure_ascii=False),
        tags.LEGS: "[]",  # unlike a run that may have been extended with no record of it
        tags.GIT_COMMIT: commit,
        tags.GIT_DIRTY: json.dumps(bool(changes)) if commit else None,
        **versions,
    }


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("orchestrator", "tensorflow", "keras", "numpy", "mlflow"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # installed under another name, as tensorflow-rocm is
            versions[name] = getattr(importlib.import_module(name), "__version__", "unknown")
    return versions


def command_for(store: Store, *words: str) -> str:
    """A command line about a run of this store, ready to paste."""
    where = [] if store.is_default else [f"tracking.uri={store.shown_uri}"]
    quoted = (word if word.replace("-", "").isalnum() else shlex.quote(word) for word in (*words, *where))
    return f"python -m orchestrator {' '.join(quoted)}"


def how_to_continue(store: Store, reference: str, can_repeat: bool) -> str:
    again = ", run the same command again, or" if can_repeat else ""
    return f"To continue{again}: {command_for(store, 'resume', reference)}"


def after_divergence(store: Store, run_id: str, config: Config) -> str:
    lower = f"optimizer.learning_rate={config.optimizer['learning_rate'] / 10:.3g}"
    fork = command_for(store, "fork", run_id[:12], lower)
    return f"To go on from its last good checkpoint with a lower rate: {fork}"


def description(config: Config, recorder: Recorder, store: Store) -> str:
    """Markdown for the MLflow UI. Indented lines are code there, so the notes stay plain text."""

    def verbatim(text: str) -> str:
        return "".join(f"    {line}\n" for line in text.splitlines())

    commands = next_commands(config, recorder.id[:12], has_model=(recorder.files / MODEL).exists())
    notes = f"Notes:\n\n{verbatim(redact(config.notes)[:4000])}\n" if config.notes else ""
    lines = "\n".join(command_for(store, *words) for words in commands)
    return f"{notes}To continue or use this run:\n\n{verbatim(lines)}"


def store_code(config: Config, files: Path) -> None:
    """Keep a copy of the user's modules, without their secrets."""
    modules = modules_of(config)
    sources = stored_modules(modules)
    stored = {
        file.relative_to(files / CODE).as_posix(): file.read_bytes() for file in (files / CODE).rglob("*.py")
    }
    # A copy that holds the secrets stays, since it may be the only one.
    as_written = {relative: file.read_bytes() for relative, file in modules.items()}
    if stored not in (sources, as_written):
        with whole_folder(files / CODE) as folder:
            for relative, source in sources.items():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (folder / relative).write_bytes(source)


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
