"""Measurements and long checks, which the tests leave out. `python -m benchmarks --help` lists them."""
