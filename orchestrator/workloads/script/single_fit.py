"""One call of `fit` on a live model as a workload."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.identity import Identity, identify
from orchestrator.config.script import FIT_CALL
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.terminal import note
from orchestrator.workloads.base import UNSEEN_DATA, Workload, WorkloadSetup
from orchestrator.workloads.features import SINGLE_FIT, Feature, Support
from orchestrator.workloads.script.patches import fit_in_engine
from orchestrator.workloads.script.seeds import hashed
from orchestrator.workloads.script.session import ScriptRun
from orchestrator.workloads.script.workload import finish, set_aside_if_different


@dataclass
class SingleFit(Workload):
    """The model and the arguments of `model.fit`, which no other process can be given."""

    support = Support(SINGLE_FIT, frozenset({Feature.RUN_TIME, Feature.DIAGNOSE}))

    model: Any
    arguments: Sequence[Any]
    named: Mapping[str, Any]
    history: Any = None  # what the call has returned

    @staticmethod
    def handles(program: str | None) -> bool:
        return program == FIT_CALL

    @property
    def has_used_up_data(self) -> bool:
        """Whether a call that was given up has taken batches that the next one would miss."""
        data = [*self.arguments, *self.named.values()]
        return self._script.has_read_again or any(isinstance(each, Iterator) for each in data)

    def prepare(self, setup: WorkloadSetup) -> Identity:
        import_tensorflow()
        # This is enough to keep a notebook's models apart. The data and the step are compared later.
        layers = [type(layer).__name__ for layer in self.model.layers]
        outline = (type(self.model).__name__, layers, self.named.get("epochs"))
        return dataclasses.replace(identify(setup.config, UNSEEN_DATA), code=str(hashed(outline)))

    def train(self, run: OpenRun, prune: Pruner | None) -> None:
        self._script = ScriptRun(run, prune, is_seeded=False)
        with run.checking():
            note(f"Training {run.recorder.name}.")
        with fit_in_engine(), self._script.active(), set_aside_if_different(run):
            self.history = self.model.fit(*self.arguments, **self.named)

    def store_model(self) -> RunResult:
        return finish(self._script)
