"""Run a user's script unchanged, and turn its `fit` calls into the engine's objects."""
