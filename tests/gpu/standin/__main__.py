"""Runs a command on a machine that seems to have NVIDIA cards."""

import argparse
import os

from tests.gpu.standin.build import BuildError
from tests.gpu.standin.environment import with_cards


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.standin", description=__doc__)
    parser.add_argument("cards", type=int, help="the number of cards")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        environment = with_cards(options.cards, os.environ)
    except (BuildError, ValueError) as error:
        parser.error(str(error))
    os.execvpe(options.program, [options.program, *options.arguments], environment)


if __name__ == "__main__":
    main()
