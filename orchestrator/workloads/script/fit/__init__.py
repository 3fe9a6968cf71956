"""Turn a script's calls of `fit` into the engine's objects."""
