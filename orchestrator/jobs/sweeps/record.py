"""A sweep's files, kept with its parent run: its plan, its trials, and the user's code and configs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from orchestrator.config.overrides import key_of
from orchestrator.credentials.lookups import RESOLVER, resolve_in_yaml
from orchestrator.credentials.stored_files import stored_modules, stored_yaml
from orchestrator.engine.objective import Objective
from orchestrator.files import read_versioned, write_atomically, write_versioned
from orchestrator.jobs.sweeps.space import SearchAxis, Space
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.redaction import override_without_secrets, redact, value_without_secrets
from orchestrator.store import migrations

FORMAT = 1
FOLDER = "sweep"  # among the parent run's files
PLAN = "plan.json"
OBJECTIVE = "objective.json"
CODE = "code"
CONF = "conf"
_OF_ONE_COMMAND = ("search.retry_failed", "tracking.uri")


def _secret_in_config(lookup: str, *, _root_: Any) -> Any:
    """Return what a stored config file lacks, which may itself refer to other keys."""
    return OmegaConf.create({"value": resolve_in_yaml(lookup)}, parent=_root_)["value"]


class SweepRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def config_dir(self) -> Path | None:
        if not (self.folder / CONF).is_dir():
            return None
        OmegaConf.register_new_resolver(RESOLVER, _secret_in_config, replace=True)
        return self.folder / CONF

    def save_plan(self, space: Space, fingerprints: list[str]) -> None:
        axes = {
            key: dataclasses.asdict(axis)
            | {"values": [value_without_secrets(key, one) for one in axis.values]}
            for key, axis in space.axes.items()
        }
        lasting = (text for text in space.fixed if key_of(text) not in _OF_ONE_COMMAND)
        fixed = [override_without_secrets(text, marks_users=True) for text in lasting]
        plan = {"fixed": fixed, "axes": axes, "data": fingerprints}
        write_versioned(self.folder / PLAN, FORMAT, plan)

    def space(self) -> Space:
        plan = read_versioned(self.folder / PLAN, FORMAT)
        axes = {}
        for key, axis in plan["axes"].items():
            bounds = axis["bounds"] and tuple(axis["bounds"])
            axes[key] = SearchAxis(**axis | {"values": tuple(axis["values"]), "bounds": bounds})
        return Space(tuple(plan["fixed"]), axes)

    def fingerprints(self) -> list[str]:
        return list(read_versioned(self.folder / PLAN, FORMAT)["data"])

    def save_objective(self, objective: Objective) -> None:
        write_versioned(self.folder / OBJECTIVE, FORMAT, dataclasses.asdict(objective))

    def objective(self) -> Objective | None:
        file = self.folder / OBJECTIVE
        if not file.exists():
            return None
        return Objective(**read_versioned(file, FORMAT))

    def save_trial(self, trial: TrialRecord) -> None:
        choices = {key: value_without_secrets(key, value) for key, value in trial.choices.items()}
        content = dataclasses.asdict(trial) | {"choices": choices, "error": redact(trial.error)}
        file = self.folder / "trials" / f"{trial.number}.json"
        write_versioned(file, migrations.TRIAL_RECORD.version, content)

    def trials(self) -> list[TrialRecord]:
        files = self.folder.glob("trials/*.json")
        found = [TrialRecord(**migrations.TRIAL_RECORD.read(file)) for file in files]
        for trial in found:
            trial.evaluations = [(step, score) for step, score in trial.evaluations]
        return sorted(found, key=lambda trial: trial.number)

    def snapshot(self, under: str, files: Mapping[str, Path]) -> None:
        """Copy in the files that the snapshot lacks, without their secrets. What it has stays as it is."""
        if under == CODE:
            contents = stored_modules(files)
        else:
            contents = {relative: stored_yaml(file) for relative, file in files.items()}
        for relative, content in contents.items():
            if not (self.folder / under / relative).exists():
                write_atomically(self.folder / under / relative, content)
