"""Stop on a signal, even when the user's code hangs."""
