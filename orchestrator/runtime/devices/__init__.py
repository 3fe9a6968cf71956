"""Discover and select devices, and budget threads and memory."""
