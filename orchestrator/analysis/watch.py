"""Watch a run's training loop, and say what wastes its time."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from orchestrator.analysis.attribution import Cost, attribute
from orchestrator.analysis.findings import Diagnosis, Finding, Measurements, find, write_diagnosis
from orchestrator.analysis.graph import py_function_lines
from orchestrator.analysis.sampler import Sampler
from orchestrator.runtime.clock import TimeLedger

SAMPLE_EVERY_S = 0.05
FIRST_LOOK_AFTER_S = 10.0
# Length buckets and the short last batch each need a trace of their own.
HEALTHY_TRACES = 24


class RunDiagnoser:
    """A context manager around the loop. Enter it on the thread that opens the ledger's phases.

    Args:
        step: The traced step.
        idle_gpus: The machine's GPUs, if the run uses none.
    """

    def __init__(self, ledger: TimeLedger, step: Any = None, idle_gpus: Sequence[str] = ()) -> None:
        self._ledger = ledger
        self._sampler = Sampler(SAMPLE_EVERY_S, lambda: ledger.current)
        self._py_functions = []
        if step:
            self._py_functions = py_function_lines(step)
        self._idle_gpus = list(idle_gpus)
        self._next_look_s = FIRST_LOOK_AFTER_S
        self._told: set[tuple[str, str | None, str | None]] = set()

    def __enter__(self) -> Self:
        self._training_s_before = self._training_seconds()
        self._sampler.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._sampler.__exit__()

    def early_findings(self, folder: Path | None = None) -> list[Finding]:
        """Return the new findings. It looks only when the training time has doubled, so call it freely.

        Each look is saved in `folder`, so that a run that is still going, or was killed, has a diagnosis.
        """
        trained_s = self._training_seconds() - self._training_s_before
        if trained_s < self._next_look_s:
            return []
        self._next_look_s = 2 * trained_s
        all_findings = self.save(folder) if folder else self.findings()
        findings = {(found.kind, found.file, found.function): found for found in all_findings}
        new = [finding for cause, finding in findings.items() if cause not in self._told]
        self._told.update(findings)
        return new

    def findings(self) -> list[Finding]:
        costs = defaultdict(float, attribute(self._sampler.seconds()))
        traces = self._sampler.traces()
        # The loop's own traces are counted exactly, and only those beyond the healthy number are waste.
        traces[None] = 0
        if self._traces > HEALTHY_TRACES:
            traces[None] = self._traces
            costs[Cost("compile")] *= 1 - HEALTHY_TRACES / self._traces
        evidence = Measurements(
            costs, traces, is_script=False, py_functions=self._py_functions, idle_gpus=self._idle_gpus
        )
        return find(evidence)

    def save(self, folder: Path) -> list[Finding]:
        """Write `diagnosis.json` among the run's files in `folder`, and return its findings."""
        findings = self.findings()
        write_diagnosis(folder, Diagnosis(findings, self._ledger.seconds()))
        return findings

    @property
    def _traces(self) -> int:
        """The number of traces so far. The loop opens the compile phase once for each new shape."""
        return self._ledger.openings["compile"]

    def _training_seconds(self) -> float:
        seconds = self._ledger.seconds()
        training = sum(seconds.values()) - seconds["startup"]
        if self._traces <= HEALTHY_TRACES:
            training -= seconds["compile"]
        return training
