"""Run a function in another process, and start it again when it is lost."""
