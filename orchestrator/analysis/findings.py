"""Turn attributed time into findings: what wastes time, where, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orchestrator.analysis import advice
from orchestrator.analysis.attribution import Cost
from orchestrator.analysis.source import surroundings
from orchestrator.files import read_versioned, write_versioned
from orchestrator.redaction import redact
from orchestrator.runtime.stacks import Line, shown_path

FILE_NAME = "diagnosis.json"
FORMAT = 1
# A finding needs both this share of the time and these seconds. Some input, evaluation and saving is healthy.
THRESHOLDS = {
    "python": (0.2, 1.0),
    "one_call": (0.4, 5.0),
    "eager": (0.2, 1.0),
    "py_function": (0.15, 0.5),
    "retracing": (0.15, 1.0),
    "input": (0.35, 2.0),
    "evaluation": (0.4, 2.0),
    "saving": (0.25, 2.0),
}
# One call of `fit` traces a few functions, some of them twice.
HEALTHY_TRACES_PER_LINE = 5

_PHASE_WORDS = {"input": "is waiting for input", "evaluation": "is evaluation", "saving": "is saving"}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        message: What was measured, and on a second line what to do.
        share: Its share of the time that is left after start-up and the first compilation.
    """

    kind: str
    message: str
    share: float
    file: str | None = None
    line: int | None = None
    function: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    # Wall time by phase, adding up to the whole.
    seconds: dict[str, float]


@dataclass(frozen=True)
class Measurements:
    costs: Mapping[Cost, float]
    traces: Mapping[Line | None, int]
    is_script: bool
    # Where the compiled step was seen to call back into Python, whatever that costs.
    py_functions: Sequence[Line | None] = ()
    idle_gpus: Sequence[str] = ()
    folder: Path = field(default_factory=Path.cwd)


def find(evidence: Measurements) -> list[Finding]:
    """Return the findings, largest share first."""
    rules = _Rules(evidence)
    findings = [*rules.python(), *rules.eager(), *rules.py_function(), *rules.retracing(), *rules.phases()]
    if evidence.idle_gpus:
        message = f"A GPU is present but unused: {', '.join(evidence.idle_gpus)}.\n{advice.IDLE_GPU}"
        findings.append(Finding("idle_gpu", message, share=0.0))
    return sorted(findings, key=lambda finding: -finding.share)


def write_diagnosis(folder: Path, diagnosis: Diagnosis) -> None:
    write_versioned(folder / FILE_NAME, FORMAT, redact(asdict(diagnosis)))


def read_diagnosis(path: Path) -> Diagnosis:
    content = read_versioned(path, FORMAT)
    return Diagnosis([Finding(**finding) for finding in content["findings"]], content["seconds"])


class _Rules:
    """Each public method yields the findings of one kind."""

    def __init__(self, evidence: Measurements) -> None:
        self.evidence = evidence
        self.settings_advice = advice.FOR_SCRIPTS if evidence.is_script else advice.FOR_RUNS
        self.costs = {cost: seconds for cost, seconds in evidence.costs.items() if not self._is_set_up(cost)}
        self.total = sum(self.costs.values())

    def python(self) -> Iterator[Finding]:
        blocks: defaultdict[object, dict[Cost, float]] = defaultdict(dict)
        for cost, seconds in self._costs_of("python").items():
            blocks[_block_of(cost)][cost] = seconds
        findings = [self._python_finding(costs, "is Python in") for costs in blocks.values()]
        if not any(findings):
            # No block is slow by itself, but all of them together may be.
            repeating = self._repeating_costs_of("python")
            findings = [self._python_finding(repeating, "is Python in your code, most of all in")]
        yield from filter(None, findings)

    def eager(self) -> Iterator[Finding]:
        costs = self._repeating_costs_of("eager")
        if self._matters("eager", costs):
            yield self._finding("eager", costs, "is eager execution", advice.EAGER)

    def py_function(self) -> Iterator[Finding]:
        costs = self._costs_of("py_function")
        line = _hottest_line(costs) or next(filter(None, self.evidence.py_functions), None)
        if self._matters("py_function", costs):
            yield self._finding("py_function", costs, "is a py_function", advice.PY_FUNCTION, line)
        elif self.evidence.py_functions:
            message = f"The training step calls a py_function{self._at(line)}.\n{advice.PY_FUNCTION}"
            share = sum(costs.values()) / (self.total or 1)
            yield self._located("py_function", message, share, line)

    def retracing(self) -> Iterator[Finding]:
        for cost, seconds in self._costs_of("compile").items():
            costs = {cost: seconds}
            if not self._matters("retracing", costs):
                continue
            what = f"is retracing, {self.evidence.traces[cost.line]} times or more"
            if cost.line:
                yield self._finding("retracing", costs, f"{what},", advice.RETRACING)
            else:
                yield self._finding("retracing", costs, what, self.settings_advice["retracing"])

    def phases(self) -> Iterator[Finding]:
        trains = self._costs_of("compute") or self._costs_of("eager") or not self.evidence.is_script
        for phase, what in _PHASE_WORDS.items():
            costs = self._repeating_costs_of(phase)
            if trains and self._matters(phase, costs):
                yield self._finding(phase, costs, what, self.settings_advice[phase])

    def _python_finding(self, costs: dict[Cost, float], what: str) -> Finding | None:
        line = _hottest_line(costs)
        if line is None:
            return None
        around = surroundings(line)
        pattern = advice.recognise([around.text, around.function, around.block_text])
        repeats = any(cost.repeats for cost in costs)
        remedy = advice.PYTHON
        waits = not around.loop_starts
        if pattern:
            repeats = repeats or pattern.loops
            remedy = pattern.advice
            waits = pattern.waits
        threshold = "python"
        if not repeats:
            threshold = "one_call"
            remedy = advice.ONE_CALL
        if not self._matters(threshold, costs):
            return None
        if waits and any(cost.awaited for cost in costs):
            return self._finding("input", costs, "is waiting for input from", remedy, preposition="")
        return self._finding("python", costs, what, remedy, preposition="")

    def _is_set_up(self, cost: Cost) -> bool:
        """Return whether any run has this cost once: start-up, and a healthy number of traces."""
        if cost.activity == "compile":
            return self.evidence.traces.get(cost.line, 0) <= HEALTHY_TRACES_PER_LINE
        return cost.activity == "startup"

    def _repeating_costs_of(self, activity: str) -> dict[Cost, float]:
        return {cost: seconds for cost, seconds in self._costs_of(activity).items() if cost.repeats}

    def _costs_of(self, activity: str) -> dict[Cost, float]:
        return {cost: seconds for cost, seconds in self.costs.items() if cost.activity == activity}

    def _matters(self, threshold: str, costs: Mapping[Cost, float]) -> bool:
        least_share, least_seconds = THRESHOLDS[threshold]
        return sum(costs.values()) >= max(least_seconds, least_share * self.total)

    def _finding(
        self,
        kind: str,
        costs: Mapping[Cost, float],
        what: str,
        remedy: str,
        line: Line | None = None,
        preposition: str = " in",
    ) -> Finding:
        line = line or _hottest_line(costs)
        share = sum(costs.values()) / self.total
        gain = "many times"
        if share < 0.98:
            gain = f"up to {1 / (1 - share):.1f}x"
        message = (
            f"{share:.0%} of training time {what}{self._at(line, preposition)}. "
            f"Without it this run could be {gain} faster.\n{remedy}"
        )
        return self._located(kind, message, share, line)

    def _at(self, line: Line | None, preposition: str = " in") -> str:
        if line is None:
            return ""
        function = surroundings(line).function
        place = f"{preposition} {shown_path(line, self.evidence.folder)}:{line.number}"
        if function == "<module>":
            return place
        return f"{place} ({function})"

    def _located(self, kind: str, message: str, share: float, line: Line | None) -> Finding:
        if line is None:
            return Finding(kind, message, round(share, 4))
        file = shown_path(line, self.evidence.folder)
        return Finding(kind, message, round(share, 4), file, line.number, surroundings(line).function)


def _block_of(cost: Cost) -> tuple[str, int]:
    """Locate the code that one finding covers: a function that is called often, a loop, or the line."""
    assert cost.line is not None
    around = surroundings(cost.line)
    if cost.called_often:
        return cost.line.file, around.function_start
    if around.loop_starts:
        return cost.line.file, around.loop_starts[0]
    return cost.line.file, cost.line.number


def _hottest_line(costs: Mapping[Cost, float]) -> Line | None:
    """Return the costliest line, unless most of the time belongs to no line of the user's."""
    seconds: defaultdict[Line | None, float] = defaultdict(float)
    for cost, spent in costs.items():
        seconds[cost.line] += spent
    without_a_line = seconds.pop(None, 0)
    if sum(seconds.values()) <= without_a_line:
        return None
    return max(seconds, key=lambda line: seconds[line])
