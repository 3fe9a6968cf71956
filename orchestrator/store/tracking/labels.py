"""Change a stored run's name and notes, whether or not it has anything left to train."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from orchestrator.config import overrides as syntax
from orchestrator.config.schema import Config
from orchestrator.config.search_path import hydra_errors
from orchestrator.errors import UserError
from orchestrator.redaction import redact
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.limits import LONGEST_NAME, safe_value
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.terminal import note

_LABELS = ("name", "run_name", "notes")
_CHANGED_NOTES = f"{tags.CHANGED_PREFIX}notes"
_LONGEST_NOTES = 4000
# Every description starts with the notes, indented so that the MLflow UI shows them as plain text.
_NOTES_IN_DESCRIPTION = re.compile(r"(Notes:\n\n)?( {4}.*\n|\s*\n)*")


def relabel(store: Store, run: RunInfo, overrides: Sequence[str]) -> list[str]:
    """Record the labels among the overrides, and return the other overrides.

    Raises:
        UserError: A label cannot be applied. None has been, then.
    """
    labels = {syntax.key_of(text): _value(text) for text in overrides if syntax.key_of(text) in _LABELS}
    if "name" in labels:
        _require_same_experiment(store, run, labels["name"])
    _record(store, run, labels)
    return [text for text in overrides if syntax.key_of(text) not in _LABELS]


def follow_labels(store: Store, run: RunInfo, config: Config) -> RunInfo:
    """Give a run the labels of the command that continues it, and return the run as it then is."""
    labels = {}
    if config.run_name and redact(config.run_name) != run.name:
        labels["run_name"] = redact(config.run_name)
    if config.notes and redact(config.notes) != current_notes(run, run.params.get("notes")):
        labels["notes"] = redact(config.notes)
    _record(store, run, labels)
    return store.get_run(run.id)


def _record(store: Store, run: RunInfo, labels: Mapping[str, str | None]) -> None:
    changes: dict[str, str] = {}
    if "run_name" in labels:
        changes |= _name_tags(run, labels["run_name"])
    if "notes" in labels:
        changes |= _notes_tags(run, labels["notes"])
    with store.errors():
        for key, value in changes.items():
            store.client.set_tag(run.id, key, safe_value(value), synchronous=True)
    if tags.NAME in changes:
        note(f"{run.name} is now named {changes[tags.NAME]}.")
    if "notes" in labels:
        note(f"Recorded the notes of {changes.get(tags.NAME, run.name)}.")


def current_notes(run: RunInfo, configured: str | None) -> str:
    """Return the notes that a run was given last. `configured` are those that it started with."""
    notes = run.tags.get(_CHANGED_NOTES)
    if notes is None:
        return configured or ""
    if notes == "null":
        return ""
    return notes


def _value(text: str) -> str | None:
    override = syntax.parse(text, multirun=False)
    if override.is_delete():
        return None
    if override.is_sweep_override():
        raise UserError(f"{text} gives several values.\nPut it in quotes to make it one text.")
    with hydra_errors():
        value: Any = OmegaConf.create([override.value()])[0]
    if value is None:
        return None
    return str(redact(str(value)))


def _require_same_experiment(store: Store, run: RunInfo, name: str | None) -> None:
    experiment = store.experiment_names().get(run.experiment_id)
    if name != experiment:
        raise UserError(
            f"{run.name} is in the experiment {experiment}, and MLflow cannot move a run to another.\n"
            "To rename the run itself, pass run_name=NAME."
        )


def _name_tags(run: RunInfo, name: str | None) -> dict[str, str]:
    if not name:
        raise UserError(f"{run.name} cannot be left without a name.\nGive one, as in run_name=baseline.")
    name = safe_value(name, LONGEST_NAME)
    return {tags.NAME: name, f"{tags.CHANGED_PREFIX}run_name": name}


def _notes_tags(run: RunInfo, notes: str | None) -> dict[str, str]:
    description = _NOTES_IN_DESCRIPTION.sub("", run.tags.get(tags.DESCRIPTION, ""), count=1)
    if notes:
        description = f"Notes:\n\n{textwrap.indent(notes[:_LONGEST_NOTES], '    ')}\n\n{description}"
    return {tags.DESCRIPTION: description, _CHANGED_NOTES: notes or "null"}
