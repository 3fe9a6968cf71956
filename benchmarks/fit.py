"""Our loop against `model.fit`, in steady state and as whole commands, and what our bookkeeping costs.

    python benchmarks/fit.py --data DIR --fashion DIR [--rounds 5] [dense tiny cnn seq2seq]

`--data` holds ChatbotData.csv and cifar10-sample.tar.gz, and `--fashion` the IDX files of Fashion-MNIST.
Each round runs every contender once, in turn. A GPU is used where there is one.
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

from fit_contenders import bookkeeping_shares, call_fit, matrix_product_rate, ours
from fit_workloads import WORKLOADS, Workload

DENSE_WIDTHS = (3072, 512, 256, 256, 128, 128, 64, 64, 10)
# Validation losses after the same number of steps may differ by this share, as they do between seeds.
LEARNS_ALIKE = 0.15
# Long enough for two of the checkpoints that are due every 30 s.
BOOKKEEPING_RUN_S = 65


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Rival:
    """One way to call `fit`, warmed up by two rounds in the given process."""

    def __init__(self, process: ProcessPoolExecutor, work: Workload, **settings) -> None:
        self.work, self.settings = work, settings
        self._submit = functools.partial(process.submit, call_fit, work.overrides(1), settings)
        self.round()
        self.warm_speed = self.round()

    def round(self) -> float:
        return self._submit("run", self.work.fit_steps).result()

    def validation_loss(self) -> float:
        return self._submit("validation_loss").result()


def rivals_for(name: str, work: Workload, stack: contextlib.ExitStack) -> dict[str, Rival]:
    process = stack.enter_context(new_process())
    rivals = {"default fit": Rival(process, work)}
    # The first is the default, on a CPU.
    _, *tunings = itertools.product((False, True), (1, work.steps_per_execution))
    tried = [Rival(process, work, jit=jit, steps_per_execution=count) for jit, count in tunings]
    for rival in tried:
        print(f"  tried fit with {rival.settings}: {rival.warm_speed:,.0f}")
    rivals["tuned fit"] = tuned = max(tried, key=lambda rival: rival.warm_speed)
    another = stack.enter_context(new_process())
    rivals["tuned fit, our kernels"] = Rival(another, work, **tuned.settings, our_kernels=True)
    if name == "seq2seq":
        rivals["Python one-hot loop"] = Rival(process, work, one_hot_loop=True)
    return rivals


def steady_state(name: str, work: Workload, rounds: int) -> float:
    """Returns our steps a second."""
    compared_step = work.fit_steps * (rounds + 2)
    overrides = [*work.overrides(max(work.our_steps, compared_step)), f"trainer.eval_every={compared_step}"]
    with contextlib.ExitStack() as stack:
        our_process, rivals = stack.enter_context(new_process()), rivals_for(name, work, stack)
        speeds: dict[str, list[float]] = {label: [] for label in ("ours", *rivals)}
        for _ in range(rounds):
            run = our_process.submit(ours, overrides).result()
            speeds["ours"].append(run["speed"])
            for label, rival in rivals.items():
                speeds[label].append(rival.round())
        losses = [rival.validation_loss() for rival in rivals.values()]
        peak = our_process.submit(matrix_product_rate).result() if name == "dense" else None

    our_speed = statistics.median(speeds["ours"])
    print(f"  median (least to most) of {rounds} rounds; ours chose {'XLA' if run['xla'] else 'no XLA'}")
    for label, values in speeds.items():
        median, spread = statistics.median(values), f"({min(values):,.0f} to {max(values):,.0f})"
        print(f"  {label:<24}{median:>9,.0f} {spread:<24}ours is {our_speed / median:.2f}x")
    theirs = ", ".join(f"{loss:.3f}" for loss in losses)
    print(f"  validation loss at step {compared_step}: ours {run['first_loss']:.3f}, theirs {theirs}")
    if peak:
        products = [first * second for first, second in itertools.pairwise(DENSE_WIDTHS)]
        operations = 6 * sum(products) - 2 * products[0]  # the input needs no gradient
        print(f"  {operations * our_speed / peak:.0%} of the machine's {peak / 1e9:.0f} GFLOP/s")
    if any(abs(run["first_loss"] - loss) > LEARNS_ALIKE * loss for loss in losses):
        sys.exit("The contenders did not learn equally well.")
    return our_speed / run["batch_size"]


def bookkeeping(work: Workload, steps_per_s: float) -> None:
    with new_process() as process:
        overrides = work.overrides(round(BOOKKEEPING_RUN_S * steps_per_s))
        shares = process.submit(bookkeeping_shares, overrides).result()
    parts = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
    print(f"  tracking, checkpoints and diagnosis cost at most {sum(shares.values()):.1%}: {parts}")


def whole_commands(work: Workload) -> None:
    """New processes with a new store, so that ours also creates that and times XLA. `fit` logs nothing."""
    overrides = work.overrides(work.our_steps)
    script = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from fit_contenders import Fit
Fit({overrides!r}).run({work.our_steps})
"""
    seconds = []
    for arguments in (["-m", "orchestrator", *overrides, "tracking.uri=fresh/mlflow.db"], ["-c", script]):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(f"  whole command, {work.our_steps:,} steps: ours {seconds[0]:.1f} s, fit {seconds[1]:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--fashion", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rounds", type=int, default=5)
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
