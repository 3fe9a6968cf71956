"""Decide what each sampled moment was spent on, and which of the user's lines caused it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from orchestrator.diagnostics.sampler import StackSample, line_that_traces
from orchestrator.diagnostics.source import as_written, surroundings
from orchestrator.diagnostics.stacks import Line, Role, Stack, lines_of

# A generator that feeds a compiled step runs ahead of it. It holds the step up only if it hardly ever rests.
BUSY_GENERATOR_SHARE = 0.6
_EVALUATING_FUNCTION = re.compile(
    r"(^|_)(eval(uat(e|ion))?|val(idat(e|ion))?|test)($|_(step|epoch|loop|model))"
)
_DATASET = re.compile(r"(?i)dataset|(\b|_)ds\b|\.(batch|take|prefetch)\(")
_DECISIVE = (Role.STEP, Role.COMPILED, Role.FETCH, Role.INPUT, Role.WAIT, Role.FIT)


@dataclass(frozen=True)
class Cost:
    """`activity` is a phase of the ledger, or `python`, `eager` or `py_function`."""

    activity: str
    line: Line | None = None
    # The line's whole function runs again and again: from a loop, or called back by a library.
    called_often: bool = False
    # The line ran on another thread while training waited for it.
    awaited: bool = False

    @property
    def repeats(self) -> bool:
        return self.called_often or bool(self.line and surroundings(self.line).loop_starts)


def attribute(moments: Mapping[StackSample, float]) -> dict[Cost, float]:
    costs: defaultdict[Cost, float] = defaultdict(float)
    overlapped: list[tuple[Cost, Cost, float]] = []
    iterating = {line for moment in moments if (line := _dataset_loop(moment.stack))}
    for sampled, seconds in moments.items():
        # Such a line also frees the iterator, which shows no frame and can wait seconds for TensorFlow's
        # threads. The user cannot mend that.
        stack = () if iterating.intersection(sampled.stack[:1]) else sampled.stack
        moment = sampled._replace(stack=as_written(stack), helper=as_written(sampled.helper))
        own = _own_cost(moment)
        helping = _helper_cost(moment, own)
        if moment.stalled and (helping or own).repeats:
            costs[Cost("other")] += seconds
        elif helping and own.activity == "compute" and Role.GENERATOR in moment.helper:
            overlapped.append((own, helping, seconds))
        else:
            costs[helping or own] += seconds
    generating = sum(seconds for _, _, seconds in overlapped)
    computing = sum(seconds for cost, seconds in costs.items() if cost.activity == "compute")
    generator_holds_up = generating > BUSY_GENERATOR_SHARE * (generating + computing)
    for own, helping, seconds in overlapped:
        costs[helping if generator_holds_up else own] += seconds
    return costs


def _dataset_loop(stack: Stack) -> Line | None:
    """The innermost line, if it is a `for` that is seen to read a tf.data.Dataset, or looks as if it did."""
    for line in lines_of(stack)[:1]:
        text = surroundings(line).text
        if text.startswith("for ") and (Role.INPUT in stack[: stack.index(line)] or _DATASET.search(text)):
            return line
    return None


def _own_cost(moment: StackSample) -> Cost:
    cost = _cost_of(moment.stack)
    if moment.phase is None:
        return cost
    # In a run, the ledger knows the phase, and all of the user's code is called again and again.
    if cost.activity in ("startup", "compile"):
        return cost
    if cost.activity == "py_function" or (cost.line and cost.activity != "compute"):
        return replace(cost, called_often=True, awaited=moment.phase == "input")
    if cost.activity == "eager" and moment.phase == "compute":
        return replace(cost, called_often=True)
    return Cost(moment.phase, called_often=True)


def _helper_cost(moment: StackSample, own: Cost) -> Cost | None:
    """What another thread did for the watched one, if the watched one could have been waiting for it."""
    is_callback = Role.CALLBACK in moment.helper
    if not (moment.helper and (own.activity == "input" or (own.activity == "compute" and is_callback))):
        return None
    cost = _cost_of(moment.helper)
    if cost.activity == "input" and not cost.line:
        return replace(own, activity="input", called_often=True)
    return replace(cost, called_often=True, awaited=cost.activity == "python")


def _cost_of(stack: Stack) -> Cost:
    below = list(takewhile(lambda item: isinstance(item, Role), stack))
    if Role.IMPORT in below:
        return Cost("startup")
    if Role.TRACE in stack:
        return Cost("compile", line_that_traces(stack))
    if Role.BUILD in stack:
        return Cost("startup")
    if Role.CALLBACK in stack:
        return _callback_cost(stack[: stack.index(Role.CALLBACK)])

    cost = _charged("python", stack)
    if Role.SAVE in below:
        return _charged("saving", stack, often=Role.FIT in below)
    if Role.EVALUATE in below:
        return _charged("evaluation", stack, often=Role.FIT in below)
    decisive = next((role for role in below if role in _DECISIVE), None)
    # What `fit` does to its data at each epoch is part of using it: no line of the user's could mend that.
    if decisive in (Role.INPUT, Role.WAIT) and Role.FIT not in below:
        return _charged("input", stack)
    if decisive is Role.STEP or (decisive is None and _is_eager_operation(stack, below)):
        outside_layers = stack[len(stack) - stack[::-1].index(Role.STEP) :] if Role.STEP in stack else stack
        cost = _charged("eager", outside_layers, often=Role.FIT in stack)
    elif decisive is not None:
        cost = Cost("compute")
    if cost.activity != "python" and (evaluating := _evaluating_frames(stack)):
        return _charged("evaluation", evaluating)
    if cost.activity == "python" and not cost.line:
        return Cost("other")
    # A single call into TensorFlow or Keras sets something up: a model, a dataset, a device.
    return Cost("startup") if cost.line and not cost.repeats and Role.FRAMEWORK in below else cost


def _charged(activity: str, stack: Stack, often: bool = False) -> Cost:
    """The cost, charged to the innermost of the user's lines."""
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
    line = next(iter(lines_of(stack)), None)
    if Role.GENERATOR in stack:
        return Cost("python" if line else "input", line, called_often=True, awaited=True)
    return Cost("py_function", line, called_often=True)


def _is_eager_operation(stack: Stack, below: list[Role | Line]) -> bool:
    """Whether a bare operation belongs to an eager training step, rather than to a loop over elements."""
    lines = lines_of(stack)
    if not lines or Role.FRAMEWORK not in below or Role.ELEMENT in below:
        return False
    if surroundings(lines[0]).loop_starts:
        lines = lines[:1]
    elif Role.STEP in stack:
        return True
    return any("GradientTape" in surroundings(line).block_text for line in lines)


def _evaluating_frames(stack: Stack) -> Stack:
    """The stack from the call of the user's own evaluation function outwards. Only its name gives it away."""
    for depth, item in enumerate(stack):
        if isinstance(item, Line):
            around = surroundings(item)
            if Role.FIT in stack[:depth] or "train" in around.function or "GradientTape" in around.block_text:
                break
            if _EVALUATING_FUNCTION.search(around.function):
                return stack[depth:]
    return ()
