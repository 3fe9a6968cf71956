"""Two workers against one on the Fashion-MNIST CNN, the cost of shards, and the cost of communication.

    unshare -rn sh -c 'ip link set lo up && python benchmarks/workers_speed.py FASHION_FOLDER'

Every worker has one thread. Contenders take turns, and each ratio is the median over the rounds. With a row
for each worker, a step is nearly all communication. Its bytes are those that pass the loopback interface.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from crash_campaign import query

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
STEPS, WINDOW = 200, 25
# Between its first and its second call lie only steps.
COUNTS_BYTES = """
import json, pathlib, psutil

def hook(evaluation):
    sent = evaluation.state.setdefault("sent", [])
    sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
    pathlib.Path("sent.json").write_text(json.dumps(sent))
"""


def examples_a_second(folder: Path, fashion: Path, overrides: list[str]) -> float:
    """The median of the run's logging windows."""
    settings = [
        *["+experiment=fashion_mnist", f"data.path={fashion}", "data.limit=13000", "resume=never"],
        *["data.validation_fraction=0", "device.threads=1", "trainer.jit=false"],
        *[f"trainer.max_steps={STEPS}", f"trainer.log_every={WINDOW}"],
    ]
    command = [sys.executable, "-m", "orchestrator", *settings, *overrides]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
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
        print(f"{first} / {second}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def communication(folder: Path, fashion: Path) -> None:
    (folder / "sent.py").write_text(COUNTS_BYTES)
    counted = ["hooks=[sent.hook]", f"trainer.eval_every={STEPS}", f"trainer.max_steps={2 * STEPS}"]
    for name, overrides in ONE_ROW_EACH.items():
        rows = 1 if name == "alone" else 2
        step_ms = 1000 * rows / examples_a_second(folder, fashion, [*overrides, *counted])
        first, second = json.loads((folder / "sent.json").read_text())
        print(
            f"{name}: {step_ms:.1f} ms and {(second - first) / STEPS / rows / 1e6:.2f} MB a worker and step"
        )


def ceiling(folder: Path, fashion: Path) -> None:
    """Two separate runs at once on half batches, which is two workers with nothing to exchange."""
    folders = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(2)]
    half = ["trainer.batch_size=32", f"trainer.max_steps={2 * STEPS}"]
    with ThreadPoolExecutor() as pool:
        together = sum(pool.map(lambda each: examples_a_second(each, fashion, half), folders))
    print(f"two separate runs / 1 worker: {together / examples_a_second(folder, fashion, []):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fashion", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=3, help="0 measures the ceiling and communication")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.rounds:
            compare(Path(scratch), options.fashion, options.rounds)
        else:
            ceiling(Path(scratch), options.fashion)
            communication(Path(scratch), options.fashion)
