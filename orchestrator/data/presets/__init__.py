"""A pretrained encoder's files, and what they say of its inputs. None of this needs TensorFlow."""
