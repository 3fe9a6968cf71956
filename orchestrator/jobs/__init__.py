"""What a command asks for: one run, or a group of runs, from its start to its result."""
