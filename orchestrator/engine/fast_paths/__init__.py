"""Quicker ways to compute what Keras computes. Each is tested against Keras's own code."""
