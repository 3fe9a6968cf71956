"""Print the copies and waits of a step, beside those of `model.fit`.

    python -m tests.gpu.standin 1 python -m tests.gpu.copies [WORKLOAD ...] [--json]

A workload is a task or a script, with `+xla` after its name if both sides are to use XLA.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from orchestrator.cli.script import fix_hash_seed
from orchestrator.config.compose import compose
from orchestrator.runtime.devices.device import use_device

UNDER_XLA = ["table+xla", "dense+xla"]
COLUMNS = {"ours": "Ours", "within_block": "Within a block", "fit": "`fit`"}


def count(workloads: list[str]) -> dict[str, dict]:
    """Count the workloads, or all of them if none is named, in the working folder."""
    from tests.gpu.copies import scripts, tasks

    modules = dict.fromkeys(tasks.TASKS, tasks) | dict.fromkeys(scripts.SCRIPTS, scripts)
    cases = {}
    for workload in workloads or [*modules, *UNDER_XLA]:
        name = workload.removesuffix("+xla")
        if name not in modules:
            sys.exit(f"There is no workload {name}. Choose from {', '.join(modules)}.")
        cases[workload] = (modules[name], name, name != workload)
    tasks.write_data(Path.cwd())
    table = {}
    # The peers go first, because `run` changes Keras and tf.data for the rest of the process.
    for workload, (module, name, uses_xla) in cases.items():
        table[workload] = {"fit": module.count_peer(name, uses_xla)}
    for workload, (module, name, uses_xla) in cases.items():
        table[workload] |= module.count_ours(name, uses_xla)
        print("Counted", workload, json.dumps(table[workload]), flush=True)
    return table


def print_table(table: dict[str, dict]) -> None:
    print("Each cell has a step's copies to the host, its copies to the device, and its waits.\n")
    print(f"| Workload | {' | '.join(COLUMNS.values())} |")
    print("|---|---|---|---|")
    for workload, counts in table.items():
        cells = ["{to_host:g} / {to_device:g} / {waits:g}".format(**counts[column]) for column in COLUMNS]
        print(f"| `{workload}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    fix_hash_seed()  # or `run` would start this process again halfway
    with use_device(compose(["device=gpu"]).device):
        pass  # TensorFlow must start as a run would start it, before the peers use it
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
    ):
        table = count(options.workloads)
    if options.json:
        print(json.dumps(table))
    else:
        print_table(table)


if __name__ == "__main__":
    main()
