"""Give damaged and unusual input to each of our parsers: it must give rows or a clear error. Linux only.

    python -m benchmarks fuzz                          # every target
    python -m benchmarks fuzz arff dates --cases 5000
    python -m benchmarks fuzz arff --first 17 --cases 1 --show

A case is a function of its target and its seed. It is a fault if it raises anything but a `UserError`, ends
its process, or passes the cap on CPU time or on memory. The cases are in tests/fuzz/.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa

import orchestrator
from benchmarks.arguments import add_names
from benchmarks.processes import scratch_folder, total_cpu_seconds
from tests.fuzz.cases import TARGETS, run_case

PACKAGE = str(Path(orchestrator.__file__).parent)
MOST_CPU_SECONDS = 5
MOST_BYTES = 3_000_000_000
USED = "used"
REFUSED = "refused"


def work(target: str, seeds: range, results: Connection, shows: bool) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not shows:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    for seed in seeds:
        os.mkdir(str(seed))
        os.chdir(str(seed))
        # Unhandled, the signal ends the process, also within a library's own code.
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        try:
            outcome = REFUSED
            if run_case(target, seed):
                outcome = USED
        except BaseException as error:  # a library's panic is no Exception
            traceback.print_exc()
            outcome = describe(error)
        results.send(outcome)
        os.chdir("..")


def describe(error: BaseException) -> str:
    """Return the error's type and our last line that it passed, then a tab and its message."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(PACKAGE)]
    last = (ours or frames)[-1]
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}\t{error!s:.150}"


def outcomes(target: str, seeds: range, shows: bool) -> Iterator[str]:
    """Yield the outcome of each seed. A process that a case has ended is replaced."""
    while seeds:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=work, args=(target, seeds, sender, shows))
        worker.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while seeds:
                yield receiver.recv()
                seeds = seeds[1:]
        worker.join()
        if not seeds:
            return
        if worker.exitcode == -signal.SIGPROF:
            yield "Out of time"
        else:
            yield f"Ended with status {worker.exitcode}"
        seeds = seeds[1:]


def fuzz(target: str, seeds: range, shows: bool) -> Counter[str]:
    """Count the outcomes of one target, and print the first fault of each kind."""
    counts = Counter()
    seen = set()
    with scratch_folder():
        for seed, outcome in enumerate(outcomes(target, seeds, shows), seeds.start):
            if outcome in (USED, REFUSED):
                counts[outcome] += 1
                continue
            counts["faults"] += 1
            kind = outcome.partition("\t")[0]
            if kind not in seen:
                seen.add(kind)
                print(f"  {target} {seed}: {outcome!a}", flush=True)
    print(f"{target}: {counts[USED]} used, {counts[REFUSED]} refused, {counts['faults']} faults", flush=True)
    return counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "targets", TARGETS)
    parser.add_argument("--cases", type=int, default=300, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", action="store_true", help="print messages and tracebacks")


def main(options: argparse.Namespace) -> int:
    seeds = range(options.first, options.first + options.cases)
    pa.array([])  # imports pandas, once for all workers
    total = Counter()
    for target in options.targets:
        total += fuzz(target, seeds, options.show)
    outcome = f"{total[USED]:,} used, {total['faults']} faults"
    print(f"{total.total():,} cases, {total_cpu_seconds():.0f} CPU seconds: {outcome}")
    return int(total["faults"] > 0)
