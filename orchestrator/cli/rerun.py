"""`rerun RUN`, and the lines that end it."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.cli.arguments import Parser, print_json
from orchestrator.cli.script import fix_hash_seed
from orchestrator.inference.fold_runs import has_folds
from orchestrator.jobs.folds import trained_folds
from orchestrator.jobs.rerun import original_of, repeat, require_repeatable
from orchestrator.jobs.verdict import Verdict
from orchestrator.runs.open_run import stored_numerics
from orchestrator.runs.provenance import command_for
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store, restore_artifacts
from orchestrator.store.tracking.lookup import find_trained_run
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.store.tracking.trust import require_trust_to_train
from orchestrator.terminal import count, note
from orchestrator.workloads.registry import workload_of

DIFFERS = 3  # an exit status that no error has


def run(arguments: list[str]) -> int:
    parser = Parser(
        "rerun",
        "Train a run again from its stored config, code and numerics, and compare the two. "
        f"The exit status is 0 for the same bits, and {DIFFERS} for others.",
    )
    parser.add_run()
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="paths, devices and names, such as data.path=FILE",
    )
    parser.add_json()
    options = parser.read(arguments)
    store = open_store(options.tracking_uri, create=False)
    return rerun(store, find_trained_run(store, options.run), options.overrides, options.json)


def rerun(store: Store, found: RunInfo, overrides: Sequence[str], as_json: bool = False) -> int:
    """Repeat a run or its folds, and return the exit status. A rerun that was cut off goes on."""
    if found.is_unfinished_rerun:
        note(f"{found.name} is a rerun that did not reach its verdict.")
        found, first = original_of(store, found)
        overrides = [*first, *(text for text in overrides if text not in first)]
    elif tags.RERUN_OF in found.tags and has_folds(parent := original_of(store, found)[0]):
        found = parent  # the command may have been killed between two folds
    originals = trained_folds(store, found) if has_folds(found) else [found]
    for original in originals:
        restore_artifacts(store, original)
        require_repeatable(store, original)
    if workload_of(found).owns_process:
        fix_hash_seed()
    for original in originals:
        require_trust_to_train(store, original, uses_stored_code=True)
    with _output_to_stderr() if as_json else contextlib.nullcontext():
        verdicts = [repeat(store, original, overrides) for original in originals]
    is_identical = all(verdict.is_identical for verdict in verdicts)
    if as_json:
        print_json({"identical": is_identical, "reruns": list(map(_fields, verdicts))})
    else:
        print("\n".join(line for verdict in verdicts for line in _lines(store, verdict)))
    return 0 if is_identical else DIFFERS


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, also from other processes, out of the JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _fields(verdict: Verdict) -> dict[str, Any]:
    return {
        "id": verdict.rerun.id,
        "name": verdict.rerun.name,
        "rerun_of": verdict.original.id,
        "identical": verdict.is_identical,
        "same_weights": verdict.has_same_end,
        "first_difference": verdict.difference and dataclasses.asdict(verdict.difference),
        "changes": verdict.changes,
    }


def _lines(store: Store, verdict: Verdict) -> Iterator[str]:
    original = verdict.original
    rerun = verdict.rerun
    if verdict.is_identical:
        same = f"{count(verdict.points, 'point')} on the curves"
        if tags.DIVERGED in original.tags:
            same = f"a divergence at step {original.tags[tags.DIVERGED]} and {same}"
        elif original.tags[tags.WEIGHTS_SHA256]:
            same = f"the last weights and {same}"
        yield f"{_named(rerun)} is bit-identical to {_named(original)}: {same}."
        return
    if difference := verdict.difference:
        yield f"{_named(rerun)} differs from {_named(original)}, first at step {difference.step}."
        yield f"  {difference.metric} was {_shown(difference.original)} and is {_shown(difference.rerun)}."
        if verdict.last_equal_step is not None:
            yield f"  The curves are the same up to step {verdict.last_equal_step}."
    else:
        yield f"{_named(rerun)} differs from {_named(original)}, although their curves are the same."
    for run in (original, rerun):
        if tags.DIVERGED in run.tags:
            yield f"  {run.name} diverged at step {run.tags[tags.DIVERGED]}."
    if original.tags.get(tags.WEIGHTS_SHA256) and rerun.tags.get(tags.WEIGHTS_SHA256):
        yield f"  The last weights {'are the same' if verdict.has_same_end else 'differ'}."
    if verdict.changes:
        yield "What else differs:"
        yield from (f"  {change}" for change in verdict.changes)
    else:
        yield "Nothing differs in what the two recorded of their data, code, versions and hardware."
        yield "  Look for what no run stores: the clock, unseeded randomness, or files that your code reads."
    if lacked_determinism(store, original):
        yield f"  A GPU repeats its bits only with device.deterministic=true, which {original.name} lacked."
    yield f"Compare them: {command_for(store, 'compare', original.id[:12], rerun.id[:12])}"


def lacked_determinism(store: Store, run: RunInfo) -> bool:
    """Return whether the run was on a GPU, and neither its command nor its script asked for determinism."""
    if "GPU" not in run.tags.get(tags.DEVICE, "") or run.params.get("device.deterministic") == "True":
        return False
    recorded = stored_numerics(store, run)
    return not (recorded and recorded.deterministic)


def _named(run: RunInfo) -> str:
    return f"{run.name} ({run.id[:12]})"


def _shown(value: float | None) -> str:
    return "not logged" if value is None else repr(value)
