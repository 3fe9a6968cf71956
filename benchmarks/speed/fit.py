"""Time our loop against `model.fit`, in steady state and as whole commands, and time our bookkeeping.

    python -m benchmarks fit --data DIR --fashion DIR [--peers PYTHON] [--release DIR] [WORKLOAD ...]

`--data` holds ChatbotData.csv and cifar10-sample.tar.gz, and `--fashion` the IDX files of Fashion-MNIST.
`--peers` is a Python that can run `fit_peers.py`, and `--release` a checkout of an earlier release.
The contenders take turns of about a second. A GPU is used where there is one.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import PIPE

import numpy as np

from benchmarks.arguments import add_names, resolved_path
from benchmarks.figures import processor, spread
from benchmarks.processes import ORCHESTRATOR, ROOT, new_process, run_command, scratch_folder
from benchmarks.speed.fit_contenders import (
    Fit,
    Ours,
    bookkeeping_shares,
    call,
    matrix_product_rate,
    memory_rate,
)
from benchmarks.speed.fit_peers import PEERS
from benchmarks.speed.fit_workloads import WORKLOADS, Workload
from orchestrator.config.compose import compose

HERE = Path(__file__).resolve().parent
TURNS_A_ROUND = 2
# One round is too noisy to choose among the tunings of `fit`, so this many of them run in every round.
FINALISTS = 3
# The forward pass reads them, the gradient is written, and Adam reads and writes them and their two moments.
PASSES_OVER_WEIGHTS = {"with Adam as XLA's three loops": 12, "with Adam as one loop": 9}
DENSE_WIDTHS = (3072, 512, 256, 256, 128, 128, 64, 64, 10)
# Validation losses after the same number of steps may differ by this share, as they do between seeds.
LEARNS_ALIKE = 0.15
# Long enough for two of the checkpoints that are due every 30 s.
BOOKKEEPING_RUN_S = 65


class Contender:
    """A `Fit` or `Ours` in another process, warmed up by one turn."""

    def __init__(
        self, process: ProcessPoolExecutor, kind: type, overrides: list[str], steps: int, **settings
    ):
        self.settings = settings
        self._steps = steps
        self._submit = functools.partial(process.submit, call, kind, overrides, settings)
        self.turn()

    def turn(self) -> float:
        return self.ask("run", self._steps)

    def ask(self, method: str, *arguments):
        return self._submit(method, *arguments).result()


class Program:
    """A contender in another environment, which takes a turn for each line that it is given."""

    def __init__(
        self, stack: contextlib.ExitStack, command: list[str], steps: int, **environment: str
    ) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = stack.enter_context(
            subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, stderr=self._log, text=True, env=os.environ | environment
            )
        )
        self._steps = steps
        self.turn()

    def turn(self) -> float:
        print(self._steps, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            sys.exit(self._log.read())
        seconds, self.loss = map(float, line.split())
        return seconds


def one_round(contenders: list) -> list[float]:
    """Return each one's seconds a step. Turns are short, since a shared machine's speed changes quickly."""
    turns = [[contender.turn() for contender in contenders] for _ in range(TURNS_A_ROUND)]
    return [statistics.mean(seconds) for seconds in zip(*turns, strict=True)]


def line_up(work: Workload, options: argparse.Namespace, stack: contextlib.ExitStack) -> dict:
    """Return the contenders by name. Each has had a turn and a round, so all are warm and at one step."""
    processes = {onednn: stack.enter_context(new_process()) for onednn in (None, False, True)}

    def fit(**settings) -> Contender:
        return Contender(
            processes[settings.get("onednn")], Fit, work.overrides(1), work.turn_steps, **settings
        )

    tunings = itertools.product((False, True), (False, True), (1, work.steps_per_execution))
    fits = [fit(onednn=onednn, jit=jit, steps_per_execution=count) for onednn, jit, count in tunings]
    tried = dict(zip(fits, one_round(fits), strict=True))
    for contender, step_s in tried.items():
        print(f"  tried fit with {contender.settings}: {step_s * 1000:.3g} ms a step")
    finalists = sorted(tried, key=tried.__getitem__)[:FINALISTS]
    ours = stack.enter_context(new_process())
    others = {
        "ours": Contender(ours, Ours, _by_turns(work, options.rounds), work.turn_steps),
        "default fit": fit(),
    }
    if options.peers:
        others["default fit"].ask("save_for_peers", "rows.npz")
        for peer in PEERS:
            others[peer] = Program(
                stack, [options.peers, HERE / "fit_peers.py", peer, "rows.npz"], work.turn_steps
            )
    one_round(list(others.values()))
    return others | {f"finalist {place}": each for place, each in enumerate(finalists, 1)}


def _by_turns(work: Workload, rounds: int) -> list[str]:
    steps = work.turn_steps * (1 + TURNS_A_ROUND * (1 + rounds))
    return [*work.overrides(steps), f"trainer.eval_every={work.turn_steps}"]


def steady_state(name: str, work: Workload, options: argparse.Namespace) -> float:
    """Print each contender's speed, and return our steps a second."""
    with contextlib.ExitStack() as stack:
        contenders = line_up(work, options, stack)
        losses = {
            label: each.ask("validation_loss") for label, each in contenders.items() if label not in PEERS
        }
        seconds = np.array([one_round(list(contenders.values())) for _ in range(options.rounds)])
        uses_xla = contenders["ours"].ask("finish")
    speeds = compose(work.settings).trainer.batch_size / seconds
    choice = "XLA" if uses_xla else "no XLA"
    print(f"  median (least to most) of {options.rounds} rounds; ours chose {choice}")
    for (label, contender), speed in zip(contenders.items(), speeds.T, strict=True):
        lead = spread(speeds[:, 0] / speed, ".2f")
        if label in PEERS:
            loss = f"last batch's loss {contender.loss:.3f}"
        else:
            loss = f"validation loss {losses[label]:.3f}"
        print(f"  {label:<24}{spread(speed, ',.0f'):<32}ours is {lead:<24}{loss}")
    best = np.argmax(np.median(speeds[:, -FINALISTS:], axis=0)) - FINALISTS
    print(f"  tuned fit is {list(contenders)[best]}: {list(contenders.values())[best].settings}")
    if name == "dense":
        report_bounds(np.median(speeds[:, 0]), np.median(seconds[:, 0]))
    if any(abs(losses["ours"] - loss) > LEARNS_ALIKE * loss for loss in losses.values()):
        sys.exit("The contenders did not learn equally well.")
    return 1 / np.median(seconds[:, 0])


def against_release(work: Workload, release: Path, rounds: int) -> None:
    """Time this checkout against another. Both wait in a hook, so each turn has a small evaluation too."""
    settings = [
        *_by_turns(work, rounds + 1),
        "hooks=[fit_turns.wait_for_turn]",
        "data.validation_fraction=0.01",
    ]
    shutil.copy(HERE / "fit_turns.py", ".")
    with contextlib.ExitStack() as stack:
        pair = [
            Program(
                stack,
                [*ORCHESTRATOR, *settings, f"tracking.uri={name}/mlflow.db"],
                work.turn_steps,
                PYTHONPATH=str(checkout),
            )
            for name, checkout in (("now", ROOT), ("release", release))
        ]
        now, then = np.array([one_round(pair) for _ in range(rounds)]).T
    print(f"  against the checkout {release.name}: {spread(then / now, '.2f')}")


def report_bounds(examples_per_s: float, step_s: float) -> None:
    products = [first * second for first, second in itertools.pairwise(DENSE_WIDTHS)]
    size = 4 * sum(products)
    with new_process() as process:
        peak = process.submit(matrix_product_rate).result()
        bandwidth = process.submit(memory_rate, 2 * size).result()  # as much memory as the step works in
    operations = 6 * sum(products) - 2 * products[0]  # the input needs no gradient
    print(f"  {operations * examples_per_s / peak:.0%} of the machine's {peak / 1e9:.0f} GFLOP/s")
    for how, passes in PASSES_OVER_WEIGHTS.items():
        least_s = passes * size / bandwidth
        print(
            f"  at {bandwidth / 1e9:.0f} GB/s, {passes} passes over the weights ({how}) take "
            f"{least_s * 1000:.1f} of the step's {step_s * 1000:.1f} ms"
        )


def bookkeeping(work: Workload, steps_per_s: float) -> None:
    with new_process() as process:
        overrides = work.overrides(round(BOOKKEEPING_RUN_S * steps_per_s))
        shares = process.submit(bookkeeping_shares, overrides).result()
    parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
    print(f"  tracking, checkpoints and diagnosis cost at most {sum(shares.values()):.1%}: {parts}")


def whole_commands(work: Workload) -> None:
    """Time new processes with a new store, so that ours also creates that and times XLA."""
    overrides = work.overrides(work.command_steps)
    script = f"from benchmarks.speed.fit_contenders import Fit; Fit({overrides!r}).run({work.command_steps})"
    ours = run_command([*ORCHESTRATOR, *overrides, "tracking.uri=fresh/mlflow.db"])
    fit = run_command([sys.executable, "-c", script])
    print(
        f"  whole command, {work.command_steps:,} steps: ours {ours.seconds:.1f} s, fit {fit.seconds:.1f} s"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names(parser, "workloads", WORKLOADS)
    parser.add_argument("--data", type=resolved_path, required=True)
    parser.add_argument("--fashion", type=resolved_path, required=True)
    parser.add_argument("--peers", type=os.path.abspath)
    parser.add_argument("--release", type=resolved_path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-whole", action="store_true", help="leave out the whole commands")
    parser.add_argument("--skip-bookkeeping", action="store_true", help="leave out the bookkeeping's cost")


def main(options: argparse.Namespace) -> None:
    print(processor())
    for name in options.workloads:
        print(f"\n{name}, in examples a second", flush=True)
        with scratch_folder():
            work = WORKLOADS[name](options.data, options.fashion)
            steps_per_s = steady_state(name, work, options)
            if options.release:
                against_release(work, options.release, options.rounds)
            if not options.skip_bookkeeping:
                bookkeeping(work, steps_per_s)
            if not options.skip_whole:
                whole_commands(work)
