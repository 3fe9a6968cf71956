"""The cache of prepared stores, and the memory-mapped arrays in them."""
