"""Our loop against `model.fit`, in steady state and as whole commands.

    python benchmarks/fit.py --data DIR --fashion DIR [--rounds 5] [dense tiny cnn seq2seq]

`--data` holds ChatbotData.csv and cifar10-sample.tar.gz, and `--fashion` the IDX files of Fashion-MNIST.
Each round runs every contender once, in turn. A GPU is used where there is one.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from fit_contenders import call_fit, matrix_product_rate, ours

DENSE_WIDTHS = (3072, 512, 256, 256, 128, 128, 64, 64, 10)
# Validation losses after the same number of steps may differ by this share, as they do between seeds.
LEARNS_ALIKE = 0.15


@dataclass(frozen=True)
class Workload:
    overrides: list[str]
    fit_steps: int  # in each round
    our_steps: int  # more, to last some seconds
    steps_per_execution: int


def workload(name: str, data: Path, fashion: Path) -> Workload:
    if name == "dense":
        with tarfile.open(data / "cifar10-sample.tar.gz") as archive:
            archive.extractall(filter="data")
        return Workload(
            ["+experiment=cifar10_mlp", "data.path=cifar10-sample", "data.validation_fraction=0.104"],
            140,
            1400,
            20,
        )
    if name == "tiny":
        from sklearn.datasets import load_digits

        # Noisy copies, so that neither side is timed on epochs of 45 steps.
        digits, noise = load_digits(), np.random.default_rng(0)
        images = np.tile(digits.images * 15, (40, 1, 1))
        images = np.clip(images + noise.normal(0, 90, images.shape), 0, 255).astype(np.uint8)
        np.savez("digits.npz", x_train=images[:64_000], y_train=np.tile(digits.target, 40)[:64_000])
        return Workload(["+experiment=digits", "data.path=digits.npz", "model.dropout=0"], 1500, 30_000, 50)
    if name == "cnn":
        return Workload(
            ["+experiment=fashion_mnist", f"data.path={fashion}", "data.validation_fraction=0.02"],
            30,
            180,
            10,
        )
    chatbot = [
        f"data.path={data / 'ChatbotData.csv'}",
        "data.inputs=[Q]",
        "data.target=A",
        "data.max_tokens=21",
    ]
    return Workload(
        [
            "+experiment=chatbot",
            *chatbot,
            "data.vocabulary_size=8000",
            "task.samples=0",
            "schedule.warmup_steps=0",
        ],
        20,
        160,
        10,
    )


def measure(name: str, work: Workload, rounds: int) -> None:
    compared_step = work.fit_steps * (rounds + 2)
    overrides = [*work.overrides, "schedule=constant", "trainer.epochs=null"]
    our_overrides = [
        *overrides,
        f"trainer.max_steps={max(work.our_steps, compared_step)}",
        f"trainer.eval_every={compared_step}",
    ]
    overrides.append("trainer.max_steps=1")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as our_process:

        def fit(contender: str, *call):
            return theirs.submit(call_fit, contender, *call).result()

        def start(contender: str, *settings) -> float:
            fit(contender, "start", overrides, *settings)
            fit(contender, "run", work.fit_steps)
            return fit(contender, "run", work.fit_steps)

        start("default fit")
        tunings = {
            f"fit, jit_compile={jit}, steps_per_execution={count}": (jit, count)
            for jit, count in itertools.product((False, True), (1, work.steps_per_execution))
        }
        del tunings[next(iter(tunings))]  # the default, on a CPU
        tried = {label: start(label, *settings) for label, settings in tunings.items()}
        tuned = max(tried, key=tried.__getitem__)
        fits = ["default fit", tuned]
        if name == "seq2seq":
            fits.append("Python one-hot loop")
            start(fits[-1], "auto", 1, True)
        speeds: dict[str, list[float]] = {label: [] for label in ("ours", "ours, bare", *fits)}
        for _ in range(rounds):
            run = our_process.submit(ours, our_overrides).result()
            speeds["ours"].append(run["speed"])
            for label in fits:
                speeds[label].append(fit(label, "run", work.fit_steps))
            speeds["ours, bare"].append(our_process.submit(ours, our_overrides, True).result()["speed"])
        losses = {label: fit(label, "validation_loss") for label in fits}
        peak = theirs.submit(matrix_product_rate).result() if name == "dense" else None

    our_speed = statistics.median(speeds["ours"])
    print(
        f"\n{name}: examples a second, median (least to most) of {rounds}; ours chose "
        f"{'XLA' if run['xla'] else 'no XLA'}"
    )
    for label, values in speeds.items():
        median = statistics.median(values)
        print(
            f"  {label:<52}{median:>9,.0f} ({min(values):,.0f} to {max(values):,.0f})  ours is "
            f"{our_speed / median:.2f}x"
        )
    print(f"  tuning tried: { {label: round(speed) for label, speed in tried.items()} }")
    print(
        f"  validation loss at step {compared_step}: ours {run['first_loss']:.3f}, theirs "
        f"{', '.join(f'{loss:.3f}' for loss in losses.values())}"
    )
    if peak:
        products = [first * second for first, second in itertools.pairwise(DENSE_WIDTHS)]
        operations = 6 * sum(products) - 2 * products[0]  # the input needs no gradient
        print(
            f"  {operations * our_speed / peak:.0%} of the machine's {peak / 1e9:.0f} GFLOP/s in matrix "
            "products"
        )
    if any(abs(run["first_loss"] - loss) > LEARNS_ALIKE * loss for loss in losses.values()):
        sys.exit("The contenders did not learn equally well.")


def whole_commands(work: Workload) -> None:
    """New processes in a new folder, so that ours also creates its store and times XLA. `fit` logs
    nothing."""
    overrides = [
        *work.overrides,
        "schedule=constant",
        "trainer.epochs=null",
        f"trainer.max_steps={work.our_steps}",
    ]
    script = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from fit_contenders import Fit; fit "
        f"= Fit({overrides!r})\n"
        f"for _ in range({work.our_steps // work.fit_steps}): fit.run({work.fit_steps})"
    )
    seconds = []
    for arguments in (["-m", "orchestrator", *overrides, "tracking.uri=fresh/mlflow.db"], ["-c", script]):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(
        f"  whole command, {work.our_steps:,} steps: ours {seconds[0]:.1f} s, default fit {seconds[1]:.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["dense", "tiny", "cnn", "seq2seq"])
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--fashion", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skip-whole", action="store_true", help="leave out the whole commands")
    options = parser.parse_args()
    for chosen in options.workloads:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            work = workload(chosen, options.data, options.fashion)
            measure(chosen, work, options.rounds)
            if not options.skip_whole:
                whole_commands(work)
