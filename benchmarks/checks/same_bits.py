"""Show that a change alters no bit: train short runs of every kind, and compare them with a record.

    PYTHONPATH=OLD_CHECKOUT python -m benchmarks same_bits --write before.json
    python -m benchmarks same_bits --check before.json [--only PATTERN]

It uses only `orchestrator.train`, the command line and MLflow's tables, so it runs against any commit. Bits
depend on the processor and the libraries, so a record holds only on the machine that wrote it.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orchestrator
from benchmarks.checks.same_bits_cases import CASES, COMMANDS, GROUPS, overrides_of, write_project
from benchmarks.processes import ORCHESTRATOR, new_process
from benchmarks.stores import query, trial_numbers

Record = dict[str, Any]  # `curves` and `facts`, or else `error`

ALL_CASES = [*CASES, *GROUPS, *COMMANDS]
# These show that a case which asks for XLA or micro-batches has had them.
_PLAN_TAGS = ("jit", "micro_batches")
_RESULT_TAGS = ("steps", "best_step", "weights_sha256")


def train(case: str, folder: Path) -> Record:
    """Train one case in this process. A failure is a result too, so that it does not hide the other cases."""
    os.chdir(folder)
    earlier_runs = _run_ids(folder)
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            if case in GROUPS:
                orchestrator.train(GROUPS[case].split())
                return _record_of_runs(folder, _run_ids(folder) - earlier_runs)
            result = orchestrator.train(overrides_of(case))
    except Exception:
        return {"error": output.getvalue() + traceback.format_exc()}
    tags = _tags(folder, result.id)
    facts = {name: tags[name] for name in _PLAN_TAGS}
    for name in ("steps", "best_step", "stopped_by", "weights_sha256"):
        facts[name] = getattr(result, name)
    return {"curves": _curves(folder, result.id), "facts": facts}


def run_command(case: str, folder: Path) -> Record:
    earlier_runs = _run_ids(folder)
    command = [*ORCHESTRATOR, *COMMANDS[case].split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        return {"error": done.stdout + done.stderr}
    return _record_of_runs(folder, _run_ids(folder) - earlier_runs)


def records(cases: list[str]) -> Iterator[tuple[str, Record]]:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    calls = [case for case in cases if case not in COMMANDS]
    # Replicas get a process of their own, because TensorFlow fixes its devices when it starts.
    on_one_device = [case for case in calls if "+replicas" not in case]
    on_replicas = [case for case in calls if "+replicas" in case]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder)
        for together in (on_one_device, on_replicas):
            with new_process() as worker:
                for case in together:
                    yield case, worker.submit(train, case, folder).result()
        for case in cases:
            if case in COMMANDS:
                yield case, run_command(case, folder)


def first_difference(expected: Record | None, found: Record) -> str | None:
    """Describe the earliest point at which a curve differs, or else a fact. A new curve is no difference."""
    if expected is None:
        return "the record does not have this case"
    differences = []
    for name, points in expected["curves"].items():
        for old, new in itertools.zip_longest(points, found["curves"].get(name, [])):
            if repr(old) != repr(new):  # as text, so that NaN equals NaN
                step = (old or new)[0]
                differences.append((step, f"{name} had [step, value] {old}, and has {new}"))
    if differences:
        return min(differences)[1]
    for name, old in expected["facts"].items():
        new = found["facts"].get(name)
        if new != old:
            return f"{name} was {old}, and is {new}"
    return None


def _run_ids(folder: Path) -> set[str]:
    return {run_id for (run_id,) in query(folder, "SELECT run_uuid FROM runs")}


def _tags(folder: Path, run_id: str) -> dict[str, str]:
    return dict(query(folder, "SELECT key, value FROM tags WHERE run_uuid = ?", run_id))


def _curves(folder: Path, run_id: str) -> dict[str, list]:
    sql = "SELECT key, step, value, is_nan FROM metrics WHERE run_uuid = ? ORDER BY key, step, value"
    curves = defaultdict(list)
    for name, step, value, is_nan in query(folder, sql, run_id):
        if is_nan:
            value = math.nan
        if name.startswith(("train/", "val/", "test/")):
            curves[name].append([step, value])
    return dict(curves)


def _record_of_runs(folder: Path, run_ids: set[str]) -> Record:
    """Join the runs of one command. The names of a trial's or a fold's curves and facts get its number."""
    numbers = trial_numbers(folder)
    curves = {}
    facts = {"runs": len(run_ids)}
    for run_id in run_ids:
        prefix = ""
        if run_id in numbers:
            prefix = f"{numbers[run_id]}:"
        for name, points in _curves(folder, run_id).items():
            curves[prefix + name] = points
        for name, value in _tags(folder, run_id).items():
            if name in _PLAN_TAGS + _RESULT_TAGS:
                facts[prefix + name] = value
    if not curves or not any(name.endswith("weights_sha256") for name in facts):
        return {"error": "it recorded no curve, or no weights"}
    return {"curves": curves, "facts": facts}


def write(file: Path, cases: list[str]) -> int:
    """Add the cases to the record, and return how many failed."""
    recorded = {}
    if file.exists():
        recorded = json.loads(file.read_text())
    file.parent.mkdir(parents=True, exist_ok=True)
    failures = 0
    for case, record in records(cases):
        if "error" in record:
            failures += 1
        else:
            recorded[case] = record
            file.write_text(json.dumps(recorded))
        print(f"{case:<36}{record.get('error', 'recorded')}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} cases recorded.")
    return failures


def check(file: Path, cases: list[str]) -> int:
    """Compare the cases with the record, and return how many differ or failed."""
    if not file.is_file():
        sys.exit(f"There is no record at {file}. Make one with --write.")
    recorded = json.loads(file.read_text())
    failures = 0
    for case, record in records(cases):
        problem = record.get("error") or first_difference(recorded.get(case), record)
        if problem:
            failures += 1
        print(f"{case:<36}{problem or 'same'}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} cases are the same.")
    return failures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--write", type=Path, metavar="FILE", help="record the runs; its other cases stay")
    action.add_argument("--check", type=Path, metavar="FILE", help="compare the runs with this record")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression: 'gru|replicas'")


def main(options: argparse.Namespace) -> int:
    cases = [case for case in ALL_CASES if re.search(options.only, case)]
    if not cases:
        sys.exit(f"No case matches {options.only}. There are: {', '.join(ALL_CASES)}")
    print(f"Training with {Path(orchestrator.__file__).parent}")
    if options.check:
        return int(check(options.check, cases) > 0)
    return int(write(options.write, cases) > 0)
