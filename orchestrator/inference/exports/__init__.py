"""The formats of `export`, one file each. None imports TensorFlow until it is written."""
