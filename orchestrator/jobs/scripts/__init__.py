"""The jobs that run a user's script."""
