"""Read, prepare, store and batch. Nothing here imports TensorFlow."""
