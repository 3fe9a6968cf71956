"""The checkpoint format, and the folder that holds a run's checkpoints."""
