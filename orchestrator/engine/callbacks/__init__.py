"""What happens between the loop's calls. Each file has one callback, and `base.py` the protocol."""
