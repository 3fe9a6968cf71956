"""Kill runs at random moments, and compare what they end as with runs that were never interrupted.

    python benchmarks/crash_campaign.py --results kills.jsonl [--kills 500] [--minutes 5]

It goes on until the results file holds that many kills, so the same command adds part after part. Most
starts are forks of this process, which has imported the libraries and started none, and `--cold` of them are
new interpreters. Each process notes its phase as it goes (kill_probe/), and a kill counts under the last one.
`--plant` breaks resuming on purpose, and the campaign must then fail. Linux only.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import crash_commands as commands
from crash_workloads import WORKLOADS, Workload, write_inputs

HERE = Path(__file__).resolve().parent
AIMED_AT_THE_START = 0.12
_OUTCOME = ("steps", "best_step", "best_score", "pruned", "descends_at_step", "not_bit_exact")
_LEARNED = " AND ".join(f"key NOT LIKE '{name}/%'" for name in ("time", "throughput", "system", "sweep"))


def query(folder: Path, sql: str) -> list[tuple]:
    if not (folder / "mlflow.db").exists():
        return []
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db", timeout=60)) as database:
        return database.execute(sql).fetchall()


def record(folder: Path) -> dict[str, list]:
    """Of every run in the folder. A fold or a member goes by its number."""
    numbers = dict(query(folder, "SELECT run_uuid, value FROM tags WHERE key = 'orchestrator.trial'"))

    def rows(columns: str, source: str) -> list:
        found = query(folder, f"SELECT run_uuid, {columns} FROM {source}")
        return sorted((numbers.get(run, ""), *values) for run, *values in found)

    return {
        "runs": rows("status", "runs"),
        "weights": rows("value", "tags WHERE key = 'weights_sha256'"),
        "tags": rows("key, value", f"tags WHERE key IN {_OUTCOME}"),
        "curves": rows("key, step, value", f"metrics WHERE {_LEARNED}"),
        "steps logged twice": rows("key, step", "metrics GROUP BY run_uuid, key, step HAVING count(*) > 1"),
    }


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
        self._root, self._options, self._moments = root, options, moments
        self._references: dict[str, Reference] = {}
        self.folder = root  # of the run in hand
        (root / "inputs").mkdir()
        write_inputs(root / "inputs")
        create = "from orchestrator.tracking.session import open_store; open_store()"
        subprocess.run([sys.executable, "-c", create], cwd=root / "inputs", check=True)

    def run(self, name: str, most_kills: int) -> dict[str, Any]:
        """Kill one run up to that many times, let it finish, and return its line of the results."""
        workload, cpu_before = WORKLOADS[name], cpu_seconds()
        if name not in self._references:
            self.folder = self._new_folder(name)
            self._references[name] = self._reference(workload)
        reference = self._references[name]
        self.folder = folder = self._new_folder(name, creates_store=self._moments.random() < 0.25)
        reference_cpu_s = cpu_seconds() - cpu_before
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
        counts = {"phases": phases, "starts": starts, "resumes": resumes, "points": len(found["curves"])}
        return {
            "workload": name,
            **counts,
            "numerics": numerics,
            "reference_cpu_s": round(reference_cpu_s, 1),
            "cpu_s": round(cpu_seconds() - cpu_before, 1),
        }

    def _new_folder(self, name: str, creates_store: bool = False) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._root))
        # Creating the store takes as long as two kills, so only some runs do that themselves.
        left_out = shutil.ignore_patterns(*["mlflow.db"] * creates_store)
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
        phases, starts, moments = Counter(), Counter(), self._moments
        # The reference saves as usual. An odd interval seldom meets the end of a logging window or an epoch.
        longest = 2 * reference.steps / (most + 1)
        saves_often = f"checkpoint.every_steps={max(3, min(int(longest / 4), 23)) | 1}"
        while not has_given_its_result(self.folder):
            is_cold = moments.random() < self._options.cold
            attempt = commands.Attempt(self.folder, workload, [saves_often, *self._options.set], is_cold)
            while phases.total() < most:
                aim = self._aim(reference, longest, is_last=phases.total() == most - 1 and most > 3)
                if (kill := attempt.kill(aim, moments, workload.has_workers)) is None:
                    break
                phase, has_ended_it = kill
                phases[phase] += 1
                starts["cold" if is_cold or not has_ended_it else "forked"] += 1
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


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def read_results(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def total(results: list[dict[str, Any]], part: str) -> Counter:
    return sum((Counter(result.get(part, {})) for result in results), Counter())


def print_summary(results: list[dict[str, Any]]) -> None:
    if not results:
        sys.exit("No run has been killed yet.")
    print(f"\n{'':14}{'runs':>6}{'kills':>7}{'at work':>9}{'cold':>6}{'resumes':>9}{'CPU s':>8}")
    for name in [*dict.fromkeys(result["workload"] for result in results), "all"]:
        own = [result for result in results if name in ("all", result["workload"])]
        phases, cold = total(own, "phases"), total(own, "starts")["cold"]
        at_work = sum(phases[phase] for phase in commands.AT_WORK)
        resumes, cpu_s = (sum(result.get(part, 0) for result in own) for part in ("resumes", "cpu_s"))
        print(f"{name:14}{len(own):6}{phases.total():7}{at_work:9}{cold:6}{resumes:9}{cpu_s:8.0f}")
    for part, label in (("phases", "Kills by phase"), ("starts", "Killed processes")):
        print(
            f"{label}: {', '.join(f'{count} {name}' for name, count in total(results, part).most_common())}."
        )
    print(f"Code: {', '.join(dict.fromkeys(result['code'] for result in results))}.")
    if failures := [result for result in results if "failure" in result]:
        sys.exit("\n".join(f"FAILED: {result['workload']}: {result['failure']}" for result in failures))
    print(
        "Every run has the weights and curves of one that was never interrupted, with each step logged once."
    )


def main(options: argparse.Namespace) -> None:
    root = Path(tempfile.mkdtemp(prefix="kills-"))
    file = options.results or root / "results.jsonl"
    results, deadline = read_results(file), time.monotonic() + 60 * options.minutes
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True
    )
    shares = {name: WORKLOADS[name].share for name in options.only or WORKLOADS}
    campaign = None
    while (left := options.kills - total(results, "phases").total()) > 0 and time.monotonic() < deadline:
        if not campaign:
            commands.preload()
            campaign = Campaign(root, options, random.Random(f"{options.seed} {len(results)}"))
        done = {
            name: total([each for each in results if each["workload"] == name], "phases") for name in shares
        }
        name = min(shares, key=lambda name: done[name].total() / shares[name])
        owed = -(-options.kills * shares[name] // sum(shares.values())) - done[name].total()
        try:
            result = campaign.run(name, options.kills_a_run or min(WORKLOADS[name].kills_a_run, left, owed))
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=500, help="in all, with those in the results file")
    parser.add_argument("--results", type=Path, help="gets a JSON line for each run")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after this long")
    parser.add_argument("--cold", type=float, default=0.03, help="the share of starts that are not forks")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--kills-a-run", type=int, help="in place of each workload's own number")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every command")
    parser.add_argument("--plant", choices=["optimizer", "doubled"])
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    if not hasattr(sys.modules.get("sitecustomize"), "PLANTS"):
        # Forks and cold starts must hash strings alike, and Python reads both variables only at its start.
        path = os.pathsep.join(
            filter(None, [f"{HERE}/kill_probe", str(HERE.parent), os.getenv("PYTHONPATH")])
        )
        variables = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "KILL_PROBE_PLANTED": chosen.plant or ""}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | variables)
    main(chosen)
