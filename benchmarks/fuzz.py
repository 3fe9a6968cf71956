"""Give damaged and unusual input to each of our parsers: it must give rows or a clear error. Linux only.

    python benchmarks/fuzz.py                          # every target
    python benchmarks/fuzz.py arff dates --cases 5000
    python benchmarks/fuzz.py arff --first 17 --cases 1 --show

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
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa

import orchestrator

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.fuzz.cases import TARGETS, run_case

PACKAGE = str(Path(orchestrator.__file__).parent)
MOST_CPU_SECONDS = 5
MOST_BYTES = 3_000_000_000
USED, REFUSED = "used", "refused"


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
            results.send(USED if run_case(target, seed) else REFUSED)
        except BaseException as error:  # a library's panic is no Exception
            traceback.print_exc()
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if frame.filename.startswith(PACKAGE)]
            last = (ours or frames)[-1]
            results.send(
                f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}\t{error!s:.150}"
            )
        os.chdir("..")


def outcomes(target: str, seeds: range, shows: bool) -> Iterator[str]:
    """One for each seed. A process that a case has ended is replaced."""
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
        if seeds:
            yield (
                "Out of time"
                if worker.exitcode == -signal.SIGPROF
                else f"Ended with status {worker.exitcode}"
            )
            seeds = seeds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}")
    parser.add_argument("--cases", type=int, default=300, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", action="store_true", help="print messages and tracebacks")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    seeds, total = range(options.first, options.first + options.cases), Counter[str]()
    pa.array([])  # imports pandas, once for all workers
    for target in options.targets or TARGETS:
        counts, seen = Counter[str](), set()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for seed, outcome in enumerate(outcomes(target, seeds, options.show), seeds.start):
                kind = outcome.partition("\t")[0]
                counts[kind if kind in (USED, REFUSED) else "faults"] += 1
                if kind not in (USED, REFUSED, *seen):
                    seen.add(kind)
                    print(f"  {target} {seed}: {outcome!a}", flush=True)
        print(
            f"{target}: {counts[USED]} used, {counts[REFUSED]} refused, {counts['faults']} faults", flush=True
        )
        total += counts
    seconds = sum(os.times()[:4])
    print(
        f"{total.total():,} cases, {seconds:.0f} CPU seconds: {total[USED]:,} used, {total['faults']} faults"
    )
    sys.exit(bool(total["faults"]))


if __name__ == "__main__":
    main()
