"""Train, resume exactly, sweep and compare TensorFlow and Keras models."""
