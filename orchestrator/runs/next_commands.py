"""The commands that a run's description and hints offer. Each must be one that this run accepts."""

from collections.abc import Sequence

from orchestrator.config.identity import LENGTH_KEYS
from orchestrator.config.overrides import key_of
from orchestrator.config.schema import Config
from orchestrator.config.script import FIT_CALL
from orchestrator.config.search_path import ConfigDir
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import RunInfo


def next_commands(config: Config, reference: str, has_model: bool) -> list[tuple[str, ...]]:
    """Return the words of each command. `has_model` says that a script's run has stored its model."""
    uses = [("predict", reference, "INPUT"), ("export", reference, "DIR")]
    if not config.script.path:
        return [("resume", reference), _evaluation(config, reference), *uses]
    commands: list[tuple[str, ...]] = [("compare", reference)]
    if config.script.path != FIT_CALL:
        commands = [("resume", reference), ("rerun", reference)]
    if has_model:
        commands += uses
    return commands


def fork_words(run: RunInfo, config: Config, overrides: Sequence[str], config_dir: ConfigDir) -> list[str]:
    """Return the words that fork `run`. One that has trained to its end gets as many steps again."""
    words = ["fork", run.id[:12], *overrides]
    if config_dir:
        words += ["--config-dir", str(config_dir)]
    is_at_its_end = run.status == "FINISHED" and tags.STOPPED_EARLY not in run.tags
    if is_at_its_end and not any(key_of(text) in LENGTH_KEYS for text in overrides):
        for key in LENGTH_KEYS:
            if limit := getattr(config.trainer, key.removeprefix("trainer.")):
                words.append(f"{key}={2 * limit}")
    return words


def _evaluation(config: Config, reference: str) -> tuple[str, ...]:
    data = config.data
    if data.validation_fraction == 0 and not (data.validation_path or data.test_path or data.folds):
        return "evaluate", reference, "INPUT"
    return "evaluate", reference
