"""Kill runs at random moments, and compare what they end as with runs that were never interrupted.

    python -m benchmarks crash_campaign --results kills.jsonl [--kills 500] [--minutes 5]

It goes on until the results file holds that many kills, so the same command adds part after part. Most
starts are forks of this process, which has imported the libraries and started none, and `--cold` of them are
new interpreters. Each process notes its phase as it goes (kill_probe/), and a kill counts under the last one.
`--plant` breaks resuming on purpose, and the campaign must then fail. Linux only.
"""

import argparse
import contextlib
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.crashes import crash_commands as commands
from benchmarks.crashes.crash_workloads import WORKLOADS, Workload, write_inputs
from benchmarks.processes import ROOT, total_cpu_seconds
from benchmarks.stores import query, record

PROBE_FOLDER = Path(__file__).resolve().with_name("kill_probe")
AIMED_AT_THE_START = 0.12


def has_given_its_result(folder: Path) -> bool:
    statuses = {status for (status,) in query(folder, "SELECT status FROM runs")}
    return statuses == {"FINISHED"} and not any(folder.glob(".orchestrator/runs/*/unreported"))


@dataclass(frozen=True)
class Reference:
    folder: Path
    record: dict[str, list]
    steps: int
    start_cpu_s: float  # until its first step


class Campaign:
    def __init__(self, root: Path, options: argparse.Namespace, moments: random.Random) -> None:
        self._root = root
        self._options = options
        self._moments = moments
        self._references: dict[str, Reference] = {}
        self.folder = root  # of the run in hand
        (root / "inputs").mkdir()
        write_inputs(root / "inputs")
        create = "from orchestrator.store.tracking.connection import open_store; open_store()"
        subprocess.run([sys.executable, "-c", create], cwd=root / "inputs", check=True)

    def run(self, name: str, most_kills: int) -> dict[str, Any]:
        """Kill one run up to that many times, let it finish, and return its line of the results."""
        workload = WORKLOADS[name]
        cpu_before = total_cpu_seconds()
        if name not in self._references:
            self.folder = self._new_folder(name)
            self._references[name] = self._reference(workload)
        reference = self._references[name]
        self.folder = folder = self._new_folder(name, creates_store=self._moments.random() < 0.25)
        reference_cpu_s = total_cpu_seconds() - cpu_before
        # What is chosen by timing is chosen once for a working folder.
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(reference.folder / ".orchestrator/tuning", folder / ".orchestrator/tuning")
        phases, starts = self._kill_until_done(workload, reference, most_kills)
        found = record(folder)
        if differing := [part for part in found if found[part] != reference.record[part]]:
            raise commands.Failure(f"other {', '.join(differing)} than in {reference.folder}")
        tags = query(folder, "SELECT value FROM tags WHERE key = 'resumed_at_steps'")
        resumes = sum(step > 0 for (steps,) in tags for step in json.loads(steps))
        if not resumes and sum(phases[phase] for phase in commands.AT_WORK) > 3:
            raise commands.Failure("it never went on from a checkpoint")
        numerics = json.loads(next(folder.glob(".orchestrator/runs/*/files/numerics.json")).read_text())
        shutil.rmtree(folder)
        return {
            "workload": name,
            "phases": phases,
            "starts": starts,
            "resumes": resumes,
            "points": len(found["curves"]),
            "numerics": numerics,
            "reference_cpu_s": round(reference_cpu_s, 1),
            "cpu_s": round(total_cpu_seconds() - cpu_before, 1),
        }

    def _new_folder(self, name: str, creates_store: bool = False) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._root))
        # Creating the store takes as long as two kills, so only some runs do that themselves.
        left_out = None
        if creates_store:
            left_out = shutil.ignore_patterns("mlflow.db")
        return shutil.copytree(self._root / "inputs", folder, ignore=left_out, dirs_exist_ok=True)

    def _reference(self, workload: Workload) -> Reference:
        attempt = commands.Attempt(self.folder, workload, self._options.set, self._options.cold == 1)
        attempt.wait_for(commands.Aim(steps=1))
        start_cpu_s = attempt.cpu_s
        attempt.end()
        found = record(self.folder)
        if not (found["weights"] and found["curves"] and attempt.steps) or found["steps logged twice"]:
            raise commands.Failure("the reference is not a whole run")
        return Reference(self.folder, found, attempt.steps, start_cpu_s)

    def _kill_until_done(
        self, workload: Workload, reference: Reference, most: int
    ) -> tuple[Counter, Counter]:
        phases = Counter()
        starts = Counter()
        moments = self._moments
        # The reference saves as usual. An odd interval seldom meets the end of a logging window or an epoch.
        longest = 2 * reference.steps / (most + 1)
        saves_often = f"checkpoint.every_steps={max(3, min(int(longest / 4), 23)) | 1}"
        while not has_given_its_result(self.folder):
            is_cold = moments.random() < self._options.cold
            attempt = commands.Attempt(self.folder, workload, [saves_often, *self._options.set], is_cold)
            while phases.total() < most:
                aim = self._aim(reference, longest, is_last=phases.total() == most - 1 and most > 3)
                kill = attempt.kill(aim, moments, workload.has_workers)
                if kill is None:
                    break
                phase, has_ended_it = kill
                phases[phase] += 1
                if is_cold or not has_ended_it:
                    starts["cold"] += 1
                else:
                    starts["forked"] += 1
                if has_ended_it:
                    break
            attempt.end()
        return phases, starts

    def _aim(self, reference: Reference, most_steps: float, is_last: bool) -> commands.Aim:
        if is_last:
            return commands.Aim(at_the_end=True)
        steps = self._moments.uniform(1, most_steps)
        if self._moments.random() < AIMED_AT_THE_START:
            return commands.Aim(steps, self._moments.uniform(0, reference.start_cpu_s))
        return commands.Aim(steps)


def read_results(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    return [json.loads(line) for line in file.read_text().splitlines()]


def total(results: list[dict[str, Any]], part: str) -> Counter:
    return sum((Counter(result.get(part, {})) for result in results), Counter())


def print_summary(results: list[dict[str, Any]]) -> None:
    if not results:
        sys.exit("No run has been killed yet.")
    print(f"\n{'':14}{'runs':>6}{'kills':>7}{'at work':>9}{'cold':>6}{'resumes':>9}{'CPU s':>8}")
    for name in [*dict.fromkeys(result["workload"] for result in results), "all"]:
        own = [result for result in results if name in ("all", result["workload"])]
        phases = total(own, "phases")
        cold = total(own, "starts")["cold"]
        at_work = sum(phases[phase] for phase in commands.AT_WORK)
        resumes = sum(result.get("resumes", 0) for result in own)
        cpu_s = sum(result.get("cpu_s", 0) for result in own)
        print(f"{name:14}{len(own):6}{phases.total():7}{at_work:9}{cold:6}{resumes:9}{cpu_s:8.0f}")
    for part, label in (("phases", "Kills by phase"), ("starts", "Killed processes")):
        counts = ", ".join(f"{count} {name}" for name, count in total(results, part).most_common())
        print(f"{label}: {counts}.")
    print(f"Code: {', '.join(dict.fromkeys(result['code'] for result in results))}.")
    if failures := [result for result in results if "failure" in result]:
        sys.exit("\n".join(f"FAILED: {result['workload']}: {result['failure']}" for result in failures))
    print(
        "Every run has the weights and curves of one that was never interrupted, with each step logged once."
    )


def next_run(results: list[dict[str, Any]], options: argparse.Namespace) -> tuple[str, int]:
    """Return the workload that is furthest behind its share of the kills, and how often to kill it."""
    shares = {name: WORKLOADS[name].share for name in options.only or WORKLOADS}
    done = Counter()
    for result in results:
        done[result["workload"]] += sum(result.get("phases", {}).values())
    name = min(shares, key=lambda name: done[name] / shares[name])
    if options.kills_a_run:
        return name, options.kills_a_run
    owed = math.ceil(options.kills * shares[name] / sum(shares.values())) - done[name]
    return name, min(WORKLOADS[name].kills_a_run, options.kills - done.total(), owed)


def restart_with_the_probe(planted: str | None) -> None:
    """Run this command again with the probe and a fixed hash seed, which Python reads only at its start.

    Forks and cold starts must hash strings alike.
    """
    if hasattr(sys.modules.get("sitecustomize"), "PLANTS"):
        return
    variables = {
        "PYTHONPATH": f"{PROBE_FOLDER}{os.pathsep}{os.environ['PYTHONPATH']}",
        "PYTHONHASHSEED": "0",
        "KILL_PROBE_PLANTED": planted or "",
    }
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=500, help="in all, with those in the results file")
    parser.add_argument("--results", type=Path, help="gets a JSON line for each run")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    parser.add_argument("--cold", type=float, default=0.03, help="the share of starts that are not forks")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--kills-a-run", type=int, help="in place of each workload's own number")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every command")
    parser.add_argument("--plant", choices=["optimizer", "doubled"])
    parser.add_argument("--seed", type=int, default=0)


def main(options: argparse.Namespace) -> None:
    restart_with_the_probe(options.plant)
    root = Path(tempfile.mkdtemp(prefix="kills-"))
    file = options.results or root / "results.jsonl"
    results = read_results(file)
    deadline = time.monotonic() + 60 * options.minutes
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    campaign = None
    while total(results, "phases").total() < options.kills and time.monotonic() < deadline:
        if not campaign:
            commands.preload()
            campaign = Campaign(root, options, random.Random(f"{options.seed} {len(results)}"))
        name, kills = next_run(results, options)
        try:
            result = campaign.run(name, kills)
        except commands.Failure as failure:
            result = {"workload": name, "failure": f"{failure}; see {campaign.folder / 'log.txt'}"}
        results.append(result | {"code": described.stdout.strip()})
        with file.open("a") as lines:
            print(json.dumps(results[-1]), file=lines)
        print(f"{name}: {result.get('failure') or dict(result['phases'])}", flush=True)
        if "failure" in result:
            break
    else:
        shutil.rmtree(root)
    print_summary(results)
