"""The command-line arguments that several benchmarks take."""

import argparse
from collections.abc import Collection
from pathlib import Path

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def resolved_path(text: str) -> Path:
    """Return a path that still holds when the benchmark has moved to a scratch folder."""
    return Path(text).resolve()


def add_names(parser: argparse.ArgumentParser, destination: str, known: Collection[str]) -> None:
    """Add a positional argument that takes any of the known names, and all of them by default."""

    # `choices` would refuse the default.
    def known_name(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"{text} is not one of {', '.join(known)}")
        return text

    parser.add_argument(
        destination, nargs="*", type=known_name, default=list(known), help=f"any of {', '.join(known)}"
    )
