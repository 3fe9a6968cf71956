"""`orchestrator.train`"""

import shlex
from collections.abc import Sequence

from orchestrator.config.compose import compose
from orchestrator.run import train as runs
from orchestrator.run.result import RunResult


def train(overrides: Sequence[str] | str = ()) -> RunResult:
    """Train, or continue, as the command does with these overrides: `train(["+experiment=digits"])`."""
    arguments = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    return runs.train(compose(arguments), overrides=arguments)
