"""`doctor`: check the devices, the store and Ray."""

import dataclasses
import textwrap

from orchestrator.analysis.doctor import Check, examine
from orchestrator.cli.arguments import Parser, print_json
from orchestrator.errors import OrchestratorError

_ADDRESS_KEY = "ray.address="


def run(arguments: list[str]) -> None:
    parser = Parser("doctor", "Check the machine, TensorFlow's devices, the tracking store and Ray.")
    parser.add_argument(
        "address",
        nargs="?",
        metavar=f"{_ADDRESS_KEY}HOST:PORT",
        help="the cluster to check; default: a local one",
    )
    parser.add_json()
    options = parser.read(arguments)
    if options.address and not options.address.startswith(_ADDRESS_KEY):
        parser.error(f"unrecognized arguments: {options.address}")
    checks = []
    for check in examine(options.tracking_uri, (options.address or "").removeprefix(_ADDRESS_KEY) or None):
        checks.append(check)
        if not options.json:
            print(_lines(check), flush=True)
    problems = sum(check.status == "problem" for check in checks)
    if options.json:
        print_json({"ok": not problems, "checks": [dataclasses.asdict(check) for check in checks]})
    if problems:
        raise OrchestratorError(f"{problems} of {len(checks)} checks found a problem.")


def _lines(check: Check) -> str:
    heading = f"{'ok' if check.status == 'ok' else 'PROBLEM':<9}{check.topic:<12}"
    text = check.message
    if check.fix:
        text += f"\nFix: {check.fix}"
    return heading + textwrap.indent(text, " " * len(heading)).lstrip()
