"""A stand-in for NVIDIA cards, on which unmodified TensorFlow runs. README.md gives its limits."""
