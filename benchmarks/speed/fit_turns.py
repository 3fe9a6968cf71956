"""A hook that makes a run wait for its turn. It needs only the public interface, which every release has.

For each line of input it trains until its next evaluation, and prints the seconds a step and the loss.
"""

import os
import sys
import time

_started = 0.0
_steps = 0


def wait_for_turn(evaluation) -> None:
    global _started, _steps
    if _steps:
        print((time.perf_counter() - _started) / _steps, evaluation.scores["val/loss"], flush=True)
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    _steps = int(line)
    _started = time.perf_counter()
