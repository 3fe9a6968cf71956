"""Train the task that a config names."""
