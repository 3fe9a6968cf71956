"""The loop, its compiled step, its state and its checkpoints."""
