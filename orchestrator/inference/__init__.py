"""Load a run, predict and export."""
