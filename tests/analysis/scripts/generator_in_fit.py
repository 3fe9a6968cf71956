import time

from common import MENDED, features, fit, labels


def read_batches():
    while True:
        if not MENDED:
            time.sleep(0.15)  # slow
        yield features, labels


fit(read_batches())
