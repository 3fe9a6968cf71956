"""Each stretch of Python is shorter than the 5 ms for which a thread may usually keep the GIL."""

from common import MENDED, features, labels, steps, train_step

x, y = features[:2], labels[:2]
for step in steps():
    train_step(x, y)
    if not MENDED:
        checksum = sum([number * step for number in range(60_000)])  # slow
