"""Save and restore what the user's Python objects have changed."""
