"""Count the source's syntax-tree nodes and lines, and the dense forms that we keep rare.

    python -m benchmarks plainness [CHECKOUT]

Nodes measure the amount of code, whatever its layout. The dense forms are conditional expressions, and
assignments like `a, b = x, y`.
"""

import argparse
import ast
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.processes import ROOT


def count_file(file: Path) -> Counter[str]:
    source = file.read_text("utf-8")
    counts = Counter(lines=source.count("\n"))
    for node in ast.walk(ast.parse(source)):
        counts["nodes"] += 1
        match node:
            case ast.IfExp():
                counts["conditionals"] += 1
            case ast.Assign(targets=[ast.Tuple(), *_], value=ast.Tuple()):
                counts["paired assignments"] += 1
    return counts


def print_row(name: str, counts: Counter[str]) -> None:
    rate = 1000 * counts["conditionals"] / max(counts["lines"], 1)
    pairs = counts["paired assignments"]
    print(f"{name:<16}{counts['nodes']:>9,}{counts['lines']:>9,}{rate:>30.1f}{pairs:>14,}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkout", nargs="?", type=Path, default=ROOT, help="default: this one")


def main(options: argparse.Namespace) -> None:
    package = options.checkout / "orchestrator"
    if not (package / "__init__.py").is_file():
        raise SystemExit(f"{options.checkout} has no package orchestrator. Name the root of a checkout.")
    by_part = defaultdict(Counter)
    for file in sorted(package.rglob("*.py")):
        by_part[file.relative_to(package).parts[0]] += count_file(file)
    print(f"{'':<16}{'nodes':>9}{'lines':>9}{'conditionals in 1,000 lines':>30}{'a, b = x, y':>14}")
    for name, counts in by_part.items():
        print_row(name, counts)
    print_row("all", sum(by_part.values(), Counter()))
