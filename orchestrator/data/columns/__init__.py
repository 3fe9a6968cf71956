"""What a column means: its kind, what is learned from its training rows, and its encoding."""
