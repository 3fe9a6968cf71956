"""Run tables, comparisons and plots."""
