"""Time two workers against one on the Fashion-MNIST CNN, and the cost of shards and of communication.

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks workers_speed FASHION_FOLDER'

Every worker has one thread. Contenders take turns, and each ratio is the median over the rounds. With a row
for each worker, a step is nearly all communication. Its bytes are those that pass the loopback interface.
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.arguments import resolved_path
from benchmarks.figures import spread
from benchmarks.processes import ORCHESTRATOR, run_command, scratch_folder
from benchmarks.stores import query

CONTENDERS = {
    "1 worker": [],
    "2 workers": ["device.workers=2"],
    "2 workers, 2 shards": ["device.workers=2", "trainer.shards=2"],
    "1 worker, 2 shards": ["trainer.shards=2"],
}
ONE_ROW_EACH = {
    "alone": ["trainer.batch_size=1"],
    "all-reduce": ["trainer.batch_size=2", "device.workers=2"],
    "shards": ["trainer.batch_size=2", "device.workers=2", "trainer.shards=2"],
}
RATIOS = [
    ("2 workers", "1 worker"),
    ("2 workers, 2 shards", "1 worker"),
    ("2 workers, 2 shards", "2 workers"),
    ("1 worker, 2 shards", "1 worker"),
]
STEPS = 200
WINDOW = 25
# Between its first and its second call lie only steps.
COUNTS_BYTES = """
import json, pathlib, psutil

def hook(evaluation):
    sent = evaluation.state.setdefault("sent", [])
    sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
    pathlib.Path("sent.json").write_text(json.dumps(sent))
"""


def examples_a_second(folder: Path, fashion: Path, overrides: list[str]) -> float:
    """Train a run, and return the median throughput of its logging windows."""
    settings = [
        "+experiment=fashion_mnist",
        f"data.path={fashion}",
        "data.limit=13000",
        "resume=never",
        "data.validation_fraction=0",
        "device.threads=1",
        "trainer.jit=false",
        f"trainer.max_steps={STEPS}",
        f"trainer.log_every={WINDOW}",
    ]
    run_command([*ORCHESTRATOR, *settings, *overrides], folder)
    newest = "SELECT run_uuid FROM runs ORDER BY start_time DESC LIMIT 1"
    sql = f"SELECT value FROM metrics WHERE key = 'throughput/examples_per_s' AND run_uuid = ({newest})"
    return statistics.median(value for (value,) in query(folder, sql))


def compare(folder: Path, fashion: Path, rounds: int) -> None:
    speeds = []
    for _ in range(rounds):
        speeds.append({name: examples_a_second(folder, fashion, each) for name, each in CONTENDERS.items()})
        print({name: round(speed) for name, speed in speeds[-1].items()}, flush=True)
    for first, second in RATIOS:
        ratios = [each[first] / each[second] for each in speeds]
        print(f"{first} / {second}: {spread(ratios, '.2f')}")


def communication(folder: Path, fashion: Path) -> None:
    (folder / "sent.py").write_text(COUNTS_BYTES)
    counted = ["hooks=[sent.hook]", f"trainer.eval_every={STEPS}", f"trainer.max_steps={2 * STEPS}"]
    for name, overrides in ONE_ROW_EACH.items():
        rows = 1 if name == "alone" else 2
        step_ms = 1000 * rows / examples_a_second(folder, fashion, [*overrides, *counted])
        first, second = json.loads((folder / "sent.json").read_text())
        megabytes = (second - first) / STEPS / rows / 1e6
        print(f"{name}: {step_ms:.1f} ms and {megabytes:.2f} MB a worker and step")


def ceiling(folder: Path, fashion: Path) -> None:
    """Time two separate runs at once on half batches, which is two workers with nothing to exchange."""
    folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    half = ["trainer.batch_size=32", f"trainer.max_steps={2 * STEPS}"]
    with ThreadPoolExecutor() as pool:
        together = sum(pool.map(lambda each: examples_a_second(each, fashion, half), folders))
    print(f"two separate runs / 1 worker: {together / examples_a_second(folder, fashion, []):.2f}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fashion", type=resolved_path)
    parser.add_argument("--rounds", type=int, default=3, help="0 measures the ceiling and communication")


def main(options: argparse.Namespace) -> None:
    with scratch_folder() as folder:
        if options.rounds:
            compare(folder, options.fashion, options.rounds)
        else:
            ceiling(folder, options.fashion)
            communication(folder, options.fashion)
