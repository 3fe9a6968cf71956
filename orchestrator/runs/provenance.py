"""What a run records about itself before it trains."""

import functools
import importlib.metadata
import json
import platform
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.identity import LENGTH_KEYS, Identity, modules_of
from orchestrator.config.overrides import key_of
from orchestrator.config.schema import Config
from orchestrator.credentials.stored_files import stored_modules
from orchestrator.files import whole_folder
from orchestrator.inference.model_files import CODE
from orchestrator.redaction import override_without_secrets, redact
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import RunInfo, Store

HASHED_PARTS = {tags.DATA_FINGERPRINT: "data", tags.CODE_HASH: "code", tags.PRESET_HASH: "pretrained model"}


def identity_tags(identity: Identity) -> dict[str, str]:
    found = {
        tags.SETTINGS_HASH: identity.settings,
        tags.LENGTH: identity.length,
        tags.DATA_FINGERPRINT: identity.data,
        tags.CODE_HASH: identity.code,
    }
    if identity.preset:
        found[tags.PRESET_HASH] = identity.preset
    return found


def origin_tags(overrides: Sequence[str]) -> dict[str, Any]:
    found = {f"{tags.VERSION_PREFIX}{name}": version for name, version in library_versions().items()}
    shown = [override_without_secrets(text) for text in overrides]
    found[tags.OVERRIDES] = json.dumps(shown, ensure_ascii=False)
    found[tags.LEGS] = "[]"  # unlike a run that may have been extended with no record of it
    if commit := _git("rev-parse", "HEAD"):
        changes = _git("status", "--porcelain", "--untracked-files=no")
        found[tags.GIT_COMMIT] = commit
        found[tags.GIT_DIRTY] = json.dumps(bool(changes))
    return found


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
    """Return a command line about a run of this store, ready to paste."""
    if not store.is_default:
        words = (*words, f"tracking.uri={store.shown_uri}")
    quoted = (word if word.replace("-", "").isalnum() else shlex.quote(word) for word in words)
    return f"python -m orchestrator {' '.join(quoted)}"


def how_to_continue(store: Store, reference: str, can_repeat: bool) -> str:
    resume = command_for(store, "resume", reference)
    if can_repeat:
        return f"To continue, run the same command again, or: {resume}"
    return f"To continue: {resume}"


def fork_command(store: Store, run: RunInfo, config: Config, arguments: Sequence[str]) -> str:
    """Return the command that forks `run`. One that has trained to its end gets as many steps again."""
    words = ["fork", run.id[:12], *arguments]
    is_at_its_end = run.status == "FINISHED" and tags.STOPPED_EARLY not in run.tags
    if is_at_its_end and not any(key_of(text) in LENGTH_KEYS for text in arguments):
        for key in LENGTH_KEYS:
            if limit := getattr(config.trainer, key.removeprefix("trainer.")):
                words.append(f"{key}={2 * limit}")
    return command_for(store, *words)


def after_divergence(store: Store, run_id: str, config: Config) -> str:
    lower = f"optimizer.learning_rate={config.optimizer['learning_rate'] / 10:.3g}"
    fork = command_for(store, "fork", run_id[:12], lower)
    return f"To go on from its last good checkpoint with a lower rate: {fork}"


def description(store: Store, notes: str | None, commands: Iterable[Sequence[str]]) -> str:
    """Return Markdown for the MLflow UI. Indented lines are code there, so the notes stay plain text."""
    lines = "\n".join(command_for(store, *words) for words in commands)
    text = f"To continue or use this run:\n\n{_verbatim(lines)}"
    if notes:
        return f"Notes:\n\n{_verbatim(redact(notes)[:4000])}\n{text}"
    return text


def _verbatim(text: str) -> str:
    return "".join(f"    {line}\n" for line in text.splitlines())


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
