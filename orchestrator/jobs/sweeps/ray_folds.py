"""Train the folds of a command side by side, on Ray."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.identity import modules_of
from orchestrator.config.schema import Config
from orchestrator.jobs.folds import fold_configs
from orchestrator.jobs.spec import JobSpec, using_code
from orchestrator.jobs.sweeps.driver import on_ray
from orchestrator.jobs.sweeps.folds import run_folds
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking.connection import store_at


@dataclass(frozen=True)
class FoldPlan:
    shared: Config
    checked: list[Config]
    size: int

    def modules(self) -> dict[str, Path]:
        return modules_of(self.shared)


def run_folds_on_ray(spec: JobSpec) -> RunResult:
    configs = fold_configs(spec.config)
    plan = FoldPlan(spec.config, configs, len(configs))
    with using_code(spec.code), on_ray(plan, store_at(spec.tracking_uri)) as executor:
        return run_folds(spec, executor)
