"""Decide what each sampled moment was spent on, and which of the user's lines caused it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from orchestrator.analysis.sampler import StackSample, line_that_traces
from orchestrator.analysis.source import as_written, surroundings
from orchestrator.runtime.stacks import Line, Role, Stack, frames_outside, innermost_line, lines_of

# A generator that feeds a compiled step runs ahead of it. It holds the step up only if it hardly ever rests.
BUSY_GENERATOR_SHARE = 0.6
_EVALUATING_FUNCTION = re.compile(
    r"(^|_)(eval(uat(e|ion))?|val(idat(e|ion))?|test)($|_(step|epoch|loop|model))"
)
_DATASET = re.compile(r"(?i)dataset|(\b|_)ds\b|\.(batch|take|prefetch)\(")
_DECISIVE = (Role.STEP, Role.COMPILED, Role.FETCH, Role.INPUT, Role.WAIT, Role.FIT)


@dataclass(frozen=True)
class Cost:
    """Something that time was spent on.

    Attributes:
        activity: A phase of the ledger, or `python`, `eager` or `py_function`.
        line: The user's line that caused it, if there is one.
        called_often: Whether the line's whole function runs again and again, from a loop or a library.
        awaited: Whether the line ran on another thread while training waited for it.
    """

    activity: str
    line: Line | None = None
    called_often: bool = False
    awaited: bool = False

    @property
    def repeats(self) -> bool:
        return self.called_often or bool(self.line and surroundings(self.line).loop_starts)


def attribute(samples: Mapping[StackSample, float]) -> dict[Cost, float]:
    """Turn seconds by stack sample into seconds by cost."""
    costs: defaultdict[Cost, float] = defaultdict(float)
    overlapped: list[tuple[Cost, Cost, float]] = []
    dataset_loops = {_dataset_loop(sample.stack) for sample in samples}
    for sample, seconds in samples.items():
        stack = sample.stack
        if stack and stack[0] in dataset_loops:
            # Such a line also frees the iterator, which shows no frame and can wait seconds for
            # TensorFlow's threads. The user cannot mend that.
            stack = ()
        sample = sample._replace(stack=as_written(stack), helper=as_written(sample.helper))
        own = _own_cost(sample)
        helping = _helper_cost(sample, own)
        if sample.stalled and (helping or own).repeats:
            costs[Cost("other")] += seconds
        elif helping and own.activity == "compute" and Role.GENERATOR in sample.helper:
            overlapped.append((own, helping, seconds))
        else:
            costs[helping or own] += seconds
    generating = sum(seconds for _, _, seconds in overlapped)
    computing = sum(seconds for cost, seconds in costs.items() if cost.activity == "compute")
    generator_holds_up = generating > BUSY_GENERATOR_SHARE * (generating + computing)
    for own, helping, seconds in overlapped:
        if generator_holds_up:
            costs[helping] += seconds
        else:
            costs[own] += seconds
    return costs


def _dataset_loop(stack: Stack) -> Line | None:
    """Return the innermost line if it is a `for` that reads a tf.data.Dataset, or looks as if it did."""
    line = innermost_line(stack)
    if line is None:
        return None
    text = surroundings(line).text
    if text.startswith("for ") and (Role.INPUT in stack[: stack.index(line)] or _DATASET.search(text)):
        return line
    return None


def _own_cost(sample: StackSample) -> Cost:
    cost = _cost_of(sample.stack)
    if sample.phase is None:
        return cost
    # In a run, the ledger knows the phase, and all of the user's code is called again and again.
    if cost.activity in ("startup", "compile"):
        return cost
    if cost.activity == "py_function" or (cost.line and cost.activity != "compute"):
        return replace(cost, called_often=True, awaited=sample.phase == "input")
    if cost.activity == "eager" and sample.phase == "compute":
        return replace(cost, called_often=True)
    return Cost(sample.phase, called_often=True)


def _helper_cost(sample: StackSample, own: Cost) -> Cost | None:
    """Return what another thread did for the watched one, if that could have been waiting for it."""
    calls_back = own.activity == "compute" and Role.CALLBACK in sample.helper
    may_be_waiting = own.activity == "input" or calls_back
    if not sample.helper or not may_be_waiting:
        return None
    cost = _cost_of(sample.helper)
    if cost.activity == "input" and not cost.line:
        return replace(own, activity="input", called_often=True)
    return replace(cost, called_often=True, awaited=cost.activity == "python")


def _cost_of(stack: Stack) -> Cost:
    # What libraries are doing below the innermost of the user's lines.
    below = tuple(takewhile(lambda item: isinstance(item, Role), stack))
    if Role.IMPORT in below:
        return Cost("startup")
    if Role.TRACE in stack:
        return Cost("compile", line_that_traces(stack))
    if Role.BUILD in stack:
        return Cost("startup")
    if Role.CALLBACK in stack:
        return _callback_cost(stack[: stack.index(Role.CALLBACK)])
    if Role.SAVE in below:
        return _charged("saving", stack, often=Role.FIT in below)
    if Role.EVALUATE in below:
        return _charged("evaluation", stack, often=Role.FIT in below)
    decisive = next((role for role in below if role in _DECISIVE), None)
    # What `fit` does to its data at each epoch is part of using it: no line of the user's could mend that.
    if decisive in (Role.INPUT, Role.WAIT) and Role.FIT not in below:
        return _charged("input", stack)
    if decisive is Role.STEP or (decisive is None and _is_eager_operation(stack, below)):
        cost = _charged("eager", frames_outside(stack, Role.STEP), often=Role.FIT in stack)
    elif decisive is not None:
        cost = Cost("compute")
    else:
        cost = _charged("python", stack)
    if cost.activity != "python" and (evaluating := _evaluating_frames(stack)):
        return _charged("evaluation", evaluating)
    if cost.activity == "python" and not cost.line:
        return Cost("other")
    if cost.line and not cost.repeats and Role.FRAMEWORK in below:
        # A single call into TensorFlow or Keras sets something up: a model, a dataset, a device.
        return Cost("startup")
    return cost


def _charged(activity: str, stack: Stack, often: bool = False) -> Cost:
    """Charge an activity to the innermost of the user's lines."""
    lines = lines_of(stack)
    if not lines:
        return Cost(activity, called_often=often)
    callers = stack[stack.index(lines[0]) + 1 : stack.index(lines[-1])]
    called_back = any(isinstance(item, Role) and item is not Role.IMPORT for item in callers)
    looped = any(surroundings(line).loop_starts for line in lines[1:] if not _same_function(line, lines[0]))
    return Cost(activity, lines[0], often or called_back or looped)


def _same_function(one: Line, other: Line) -> bool:
    return one.file == other.file and surroundings(one).function_start == surroundings(other).function_start


def _callback_cost(stack: Stack) -> Cost:
    line = innermost_line(stack)
    if Role.GENERATOR not in stack:
        return Cost("py_function", line, called_often=True)
    if line is None:
        return Cost("input", called_often=True, awaited=True)
    return Cost("python", line, called_often=True, awaited=True)


def _is_eager_operation(stack: Stack, below: Stack) -> bool:
    """Return whether a bare operation belongs to an eager training step, and not to a loop over elements."""
    lines = lines_of(stack)
    if not lines or Role.FRAMEWORK not in below or Role.ELEMENT in below:
        return False
    if surroundings(lines[0]).loop_starts:
        lines = lines[:1]
    elif Role.STEP in stack:
        return True
    return any("GradientTape" in surroundings(line).block_text for line in lines)


def _evaluating_frames(stack: Stack) -> Stack:
    """Return the stack from the user's own evaluation function outwards. Only its name gives that away."""
    for depth, item in enumerate(stack):
        if isinstance(item, Line):
            around = surroundings(item)
            if Role.FIT in stack[:depth] or "train" in around.function or "GradientTape" in around.block_text:
                break
            if _EVALUATING_FUNCTION.search(around.function):
                return stack[depth:]
    return ()
