"""Counts the copies and waits of a training step on the stand-in GPU, beside those of `model.fit`."""
