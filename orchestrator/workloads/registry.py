"""The kinds of workload. A new one is registered here."""

from orchestrator.config.schema import Config
from orchestrator.store.tracking.store import RunInfo
from orchestrator.workloads.base import Workload
from orchestrator.workloads.configured.workload import ConfiguredWorkload
from orchestrator.workloads.script.single_fit import SingleFit
from orchestrator.workloads.script.workload import ScriptWorkload

# The first that handles a job takes it. A script handles any program, so it is last.
WORKLOADS: list[type[Workload]] = [ConfiguredWorkload, SingleFit, ScriptWorkload]


def workload_of(job: Config | RunInfo) -> type[Workload]:
    """Return the kind of workload that a config asks for, or that a stored run or sweep had."""
    program = job.script.path if isinstance(job, Config) else job.script
    return next(kind for kind in WORKLOADS if kind.handles(program))
