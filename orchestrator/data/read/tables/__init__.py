"""Rows in memory, as Arrow tables: their cells, their column names, and their pieces and chunks."""
