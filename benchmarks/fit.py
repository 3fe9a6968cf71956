"""Our loop against `model.fit`, in steady state and as whole commands, and what our bookkeeping costs.

    python benchmarks/fit.py --data DIR --fashion DIR [--rounds 7] [dense tiny cnn seq2seq]

`--data` holds ChatbotData.csv and cifar10-sample.tar.gz, and `--fashion` the IDX files of Fashion-MNIST.
The contenders take turns of about a second. A GPU is used where there is one.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from fit_contenders import Fit, Ours, bookkeeping_shares, call, matrix_product_rate
from fit_workloads import WORKLOADS, Workload

from orchestrator.config.compose import compose

TURNS_A_ROUND = 3
DENSE_WIDTHS = (3072, 512, 256, 256, 128, 128, 64, 64, 10)
# Validation losses after the same number of steps may differ by this share, as they do between seeds.
LEARNS_ALIKE = 0.15
# Long enough for two of the checkpoints that are due every 30 s.
BOOKKEEPING_RUN_S = 65


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Contender:
    """A `Fit` or `Ours` in another process, warmed up by one turn."""

    def __init__(
        self, process: ProcessPoolExecutor, kind: type, overrides: list[str], steps: int, **settings
    ):
        self.settings, self._steps = settings, steps
        self._submit = functools.partial(process.submit, call, kind, overrides, settings)
        self.turn()

    def turn(self) -> float:
        return self.ask("run", self._steps)

    def ask(self, method: str, *arguments):
        return self._submit(method, *arguments).result()


def one_round(contenders: list[Contender]) -> list[float]:
    """Each one's seconds a step. Turns are short, because a shared machine's speed changes within seconds."""
    turns = [[contender.turn() for contender in contenders] for _ in range(TURNS_A_ROUND)]
    return [statistics.mean(seconds) for seconds in zip(*turns, strict=True)]


def line_up(name: str, work: Workload, rounds: int, stack: contextlib.ExitStack) -> dict[str, Contender]:
    """Each has had a turn and a round, so all are warm and at the same step."""
    ours, stock, with_our_kernels = (stack.enter_context(new_process()) for _ in range(3))

    def fit(process: ProcessPoolExecutor = stock, **settings) -> Contender:
        return Contender(process, Fit, work.overrides(1), work.turn_steps, **settings)

    # The first is the default, on a CPU.
    _, *tunings = itertools.product((False, True), (1, work.steps_per_execution))
    tried = [fit(jit=jit, steps_per_execution=count) for jit, count in tunings]
    seconds = dict(zip(tried, one_round(tried), strict=True))
    for contender, step_s in seconds.items():
        print(f"  tried fit with {contender.settings}: {step_s * 1000:.3g} ms a step")
    tuned = min(tried, key=seconds.__getitem__)
    steps = work.turn_steps * (1 + TURNS_A_ROUND * (1 + rounds))
    our_overrides = [*work.overrides(steps), f"trainer.eval_every={work.turn_steps}"]
    others = {
        "ours": Contender(ours, Ours, our_overrides, work.turn_steps),
        "default fit": fit(),
        "tuned fit, our kernels": fit(with_our_kernels, **tuned.settings, our_kernels=True),
    }
    if name == "seq2seq":
        others["Python one-hot loop"] = fit(one_hot_loop=True)
    one_round(list(others.values()))
    return others | {"tuned fit": tuned}


def steady_state(name: str, work: Workload, rounds: int) -> float:
    """Returns our steps a second."""
    with contextlib.ExitStack() as stack:
        contenders = line_up(name, work, rounds, stack)
        losses = [contender.ask("validation_loss") for contender in contenders.values()]
        seconds = np.array([one_round(list(contenders.values())) for _ in range(rounds)])
        uses_xla = contenders["ours"].ask("finish")
    speeds = compose(work.settings).trainer.batch_size / seconds
    print(f"  median (least to most) of {rounds} rounds; ours chose {'XLA' if uses_xla else 'no XLA'}")
    for label, speed, loss in zip(contenders, speeds.T, losses, strict=True):
        lead = spread(speeds[:, 0] / speed, ".2f")
        print(f"  {label:<24}{spread(speed, ',.0f'):<32}ours is {lead:<24}validation loss {loss:.3f}")
    if name == "dense":
        report_matrix_products(np.median(speeds[:, 0]))
    if any(abs(losses[0] - loss) > LEARNS_ALIKE * loss for loss in losses):
        sys.exit("The contenders did not learn equally well.")
    return 1 / np.median(seconds[:, 0])


def spread(values: np.ndarray, form: str) -> str:
    return f"{np.median(values):{form}} ({values.min():{form}} to {values.max():{form}})"


def report_matrix_products(examples_per_s: float) -> None:
    with new_process() as process:
        peak = process.submit(matrix_product_rate).result()
    products = [first * second for first, second in itertools.pairwise(DENSE_WIDTHS)]
    operations = 6 * sum(products) - 2 * products[0]  # the input needs no gradient
    print(f"  {operations * examples_per_s / peak:.0%} of the machine's {peak / 1e9:.0f} GFLOP/s")


def bookkeeping(work: Workload, steps_per_s: float) -> None:
    with new_process() as process:
        overrides = work.overrides(round(BOOKKEEPING_RUN_S * steps_per_s))
        shares = process.submit(bookkeeping_shares, overrides).result()
    parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
    print(f"  tracking, checkpoints and diagnosis cost at most {sum(shares.values()):.1%}: {parts}")


def whole_commands(work: Workload) -> None:
    """New processes with a new store, so that ours also creates that and times XLA. `fit` logs nothing."""
    overrides = work.overrides(work.command_steps)
    script = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from fit_contenders import Fit
Fit({overrides!r}).run({work.command_steps})
"""
    seconds = []
    for arguments in (["-m", "orchestrator", *overrides, "tracking.uri=fresh/mlflow.db"], ["-c", script]):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(f"  whole command, {work.command_steps:,} steps: ours {seconds[0]:.1f} s, fit {seconds[1]:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--fashion", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-whole", action="store_true", help="leave out the whole commands")
    parser.add_argument("--skip-bookkeeping", action="store_true", help="leave out the bookkeeping's cost")
    options = parser.parse_args()
    for name in options.workloads:
        print(f"\n{name}, in examples a second", flush=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            work = WORKLOADS[name](options.data, options.fashion)
            steps_per_s = steady_state(name, work, options.rounds)
            if not options.skip_bookkeeping:
                bookkeeping(work, steps_per_s)
            if not options.skip_whole:
                whole_commands(work)


if __name__ == "__main__":
    main()
