"""The MLflow store, each run's journal, and run look-up."""
