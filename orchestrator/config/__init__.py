"""Each part's settings, their composition, and a run's identity. No heavy imports."""
